"""What all probes and analyses share between choosing their rows and writing their results.

`problem.py` has the types that a probe's job takes and returns, `variables.py` has those of a regression, and
`kinds.py` lists the probes. The folders are:

- `statistics`: means, scatter matrices and principal components, from rows that are read block by block.
- `experiments`: which rows train, validate and test, and how a hyperparameter is chosen on the validation rows.
- `bases`: the base classes of analyses, and the cache keys of their results.
- `evaluation`: the metrics, the audit's checks and the tables that are made from a probe's predictions.
"""
