"""Applies a trained autoencoder, from `models/autoencoders`, to a store or to new text.

`inputs.py` chooses the stored layer that it reads, and `checking.py` measures how well it fits there. `encoding.py` is
the command `encode`, and `live.py` serves `score` and monitors.
"""
