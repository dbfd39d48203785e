radius: 0.1
method: mtl-ibp
interval_weight: 0.1
overshoot: 1.7
ramp: 0.2
channels: [32, 64]
hidden: 256
epochs: 11
learning_rate: 0.007
l1: 5.0e-6
jitter: 0.4
averaged_epochs: 1
verifier: branch
time_budget: 240
split: test
