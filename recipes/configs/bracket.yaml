radius: 0.15
epochs: 2
