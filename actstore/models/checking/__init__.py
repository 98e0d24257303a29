"""Holds the trial: a few small forward passes that check a model after it is loaded, before it is relied on."""
