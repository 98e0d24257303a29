"""Runs a model and captures its activations, with PyTorch hooks, TransformerLens or nnsight. See `runner.py` first."""
