radius: 0.3
overshoot: 1.05
ramp: 0.15
sparse: true
channels: [12, 64]
hidden: 512
gray_kernel: 3
epochs: 46
learning_rate: 0.008
weight_decay: 0.01
beta2: 0.98
jitter: 0.3
averaged_epochs: 1
verifier: branch
time_budget: 360
split: test
