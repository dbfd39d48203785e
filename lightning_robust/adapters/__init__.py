"""A user's object in, a `RobustModel` out."""
