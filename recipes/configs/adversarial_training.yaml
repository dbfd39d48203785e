radius: 0.2
epochs: 3
train_size: 20000
val_size: 250
test_size: 2000
seed: 0
