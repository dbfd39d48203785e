digits: all
radius: 0.1
risks: [worst_case]
epochs: 6
clean_weight: 0.2
augmentation: 0.4
draws: 10000
test_examples: 500
