radius: 0.1
method: mtl-ibp
interval_weight: 0.1
overshoot: 2.0
channels: [32, 64, 64]
hidden: 256
epochs: 26
l1: 2.0e-6
jitter: 0.4
averaged_epochs: 1
verifier: branch
time_budget: 1800
split: test
