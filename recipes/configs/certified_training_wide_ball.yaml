radius: 0.3
threshold: true
overshoot: 1.05
epochs: 9
split: test
