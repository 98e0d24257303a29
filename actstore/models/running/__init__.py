"""Runs a loaded model, in this process or on workers, to gather its activations or to generate text."""
