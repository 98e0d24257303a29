"""Writes a new store from part of one store, or from several, without running a model.

`run.py` has the steps. `texts.py` chooses and stages the texts, and `models.py` copies each model's rows.
`lineage.py` records what the copy needs to draw its original's splits.
"""
