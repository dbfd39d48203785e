fashion: true
radius: 0.1
risks: [worst_case]
epochs: 15
overshoot: 1.0
augmentation: 0.0
draws: 10000
test_examples: 500
