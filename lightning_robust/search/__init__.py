"""What every kind of model answers, and the evidence that it gathers on the way."""
