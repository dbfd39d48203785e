radius: 0.3
risks: [worst_case]
epochs: 120
overshoot: 1.1
ramp: 0.4
clean_weight: 0.2
draws: 50000
test_examples: 1000
