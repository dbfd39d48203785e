radius: 0.3
method: intervals
network: thresholded
epochs: 80
overshoot: 1.05
ramp: 0.4
clean_weight: 0.1
augmentation: 0.4
learning_rate: 0.002
draws: 100000
test_examples: 1000
tried: 3  # Two other settings were certified on the same S.
