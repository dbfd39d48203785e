sigma: 0.5
radius: 1.0
epochs: 20
split: test
