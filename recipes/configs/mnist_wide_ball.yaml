radius: 0.3
risks: [worst_case]
epochs: 120
overshoot: 1.05
ramp: 0.4
clean_weight: 0.1
augmentation: 0.4
learning_rate: 0.002
draws: 50000
test_examples: 1000
tried: 2  # One other setting was certified on the same S.
