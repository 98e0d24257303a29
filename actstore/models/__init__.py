"""Finds, loads, checks and runs a language model. It knows nothing of stores.

Commands start at `choosing.find_models`, which describes a model without loading it, and then call
`opening.open_model`. The folders follow that order: `finding`, `structure`, `memory`, `weights`, `checking` and
`running`. `text` turns texts into batches, and `anatomy` and `backends` read activations out of a forward pass.
"""

__all__: list[str] = []
