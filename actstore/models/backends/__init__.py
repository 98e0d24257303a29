"""Ways to run a model and see inside it."""
