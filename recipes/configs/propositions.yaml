radius: 0.15
epochs: 30
n: 100
