radius: 0.1
threshold: true
overshoot: 2.0
ramp: 0.25
channels: [24, 48, 64]
hidden: 256
epochs: 12
split: test
