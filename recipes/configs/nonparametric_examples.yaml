train_size: 5000
test_size: 2000
seed: 0
