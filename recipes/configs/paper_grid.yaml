# Nearer the paper's size than the recipe's defaults. It needs a GPU, or days.
settings:
  network: madry
  prior_epochs: 20
  posterior_epochs: 20
  defense_steps: 20
  n: 50
  draws: 20000
  vote_size: 25
  test_examples: 2500
  learning_rate: 1.0e-4
