radius: 0.3
threshold: true
overshoot: 1.05
ramp: 0.15
channels: [16, 32]
hidden: 512
learning_rate: 0.01
jitter: 0.4
epochs: 30
split: test
