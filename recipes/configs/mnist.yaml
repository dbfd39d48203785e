radius: 0.1
risks: [worst_case]
epochs: 120
draws: 50000
test_examples: 1000
