radius: 0.3
overshoot: 1.07
ramp: 0.15
channels: [32, 64]
hidden: 512
epochs: 28
learning_rate: 0.01
l1: 5.0e-6
jitter: 0.3
averaged_epochs: 1
verifier: branch
time_budget: 360
split: test
