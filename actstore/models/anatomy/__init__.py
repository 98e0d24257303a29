"""Finds a model's blocks, and what attention and the MLP add in each, by tracing one forward pass."""
