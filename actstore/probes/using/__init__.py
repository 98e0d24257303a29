"""Runs a saved probe: on arrays of activations (`arrays.py`), and on a corpus's examples (`tables.py`)."""
