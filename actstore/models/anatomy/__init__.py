"""Finds a model's blocks, and what attention and the MLP add in each, by tracing one forward pass.

`dissecting.py` runs that pass. `flow.py` follows the additions within a block, `sorting.py` decides which of them are
attention's and which the MLP's, and `routing.py` finds a mixture of experts' router. `parts.py` has the types that
describe the result.
"""
