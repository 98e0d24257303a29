"""The code of each kind of probe, in the module that `fitting/kinds.py` names for it, and the helpers that they share.

A probe's module has `jobs(work)`, which makes the jobs that fit it. Unless it is linear or cannot be saved, it also has
`apply(arrays, layers, subset, view)`, which returns the `(rows, outputs)` scores that its saved arrays give.

A view is a run of a layer's columns that gets a probe of its own: all of them, or one head's under `--heads each`.
"""
