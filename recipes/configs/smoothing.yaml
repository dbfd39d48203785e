sigma: 0.5
radius: 1.0
epochs: 10
split: test
