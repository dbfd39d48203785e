# Choose other settings with --pilot true, which never reads S. Settings that are compared on S
# must be counted in `tried`.
settings:
  linf:
    mnist:
      epochs: 60
      exact_risks: &both [worst_case, averaged]
      test_examples: 500
    fashion:
      epochs: 30
      overshoot: 1.0
      clean_weight: 0.0
      augmentation: 0.0
      exact_risks: *both
      test_examples: 500
  l2:
    mnist: &l2
      network: dense
      epochs: 60
      overshoot: 1.0
      clean_weight: 0.0
      augmentation: 0.0
      test_examples: 500
    fashion: *l2
