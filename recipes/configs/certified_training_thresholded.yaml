radius: 0.1
threshold: true
overshoot: 1.5
ramp: 0.15
channels: [16, 32]
hidden: 512
learning_rate: 0.01
jitter: 0.4
epochs: 30
split: test
