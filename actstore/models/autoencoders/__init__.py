"""Loads trained sparse autoencoders and transcoders, through SAELens or sparsify.

`loading.py` finds one, `libraries.py` gives those of both libraries one interface, and `hook_names.py` works out which
component and layer it reads.
"""
