radius: 0.05
epochs: 100
