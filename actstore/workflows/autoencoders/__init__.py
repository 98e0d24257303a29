"""Applies trained sparse autoencoders and transcoders, which SAELens or sparsify loads.

`loading.py` finds one, and `libraries.py` gives those of both libraries one interface. `inputs.py` chooses the stored
layer that it reads, through `hook_names.py`, and `checking.py` measures how well it fits there. `encoding.py` is the
command `encode`, and `live.py` serves `score` and monitors.
"""
