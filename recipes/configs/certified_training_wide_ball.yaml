radius: 0.3
threshold: true
overshoot: 1.05
ramp: 0.2
channels: [32, 64, 64]
hidden: 256
epochs: 16
split: test
