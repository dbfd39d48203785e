radius: 0.1
method: intervals
network: thresholded
epochs: 80
overshoot: 2.0
draws: 100000
test_examples: 1000
tried: 2  # One other setting was certified on the same S.
