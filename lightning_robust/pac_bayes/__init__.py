"""Training, certifying and testing a vote."""
