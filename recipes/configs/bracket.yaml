radius: 0.1
train_radius: 0.15
epochs: 2
