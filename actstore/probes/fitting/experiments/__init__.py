"""Chooses the rows that train, validate and test a probe, and the metric that compares fits on validation rows."""
