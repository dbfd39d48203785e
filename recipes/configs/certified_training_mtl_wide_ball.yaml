radius: 0.3
method: mtl-ibp
interval_weight: 0.5
overshoot: 1.1
channels: [32, 64, 64]
hidden: 256
epochs: 26
l1: 1.0e-6
jitter: 0.4
averaged_epochs: 1
verifier: branch
time_budget: 1800
split: test
