digits: all
radius: 0.1
method: intervals
epochs: 20
batch_size: 128
overshoot: 1.3
ramp: 0.2
clean_weight: 0.0
augmentation: 0.0
draws: 30000
test_examples: 500
tried: 2  # A run of 6 epochs was certified on the same S.
