radius: 0.1
method: intervals
epochs: 120
draws: 50000
test_examples: 1000
