"""The logit lens and the ridge-mapped lens, which read a store through a model's final norm and head.

`analysis.py` is the analysis. `tokens.py` chooses its tokens, `heads.py` finds and loads the head of a stored model,
`measures.py` compares each layer's prediction with the model's own, and `figures.py` draws the results.
"""

__all__: list[str] = []
