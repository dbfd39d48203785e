fashion: true
radius: 0.1
method: intervals
epochs: 15
overshoot: 1.0
augmentation: 0.0
draws: 10000
test_examples: 500
