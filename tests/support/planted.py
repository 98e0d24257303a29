"""Stores whose subwords are noise, with a short signal in half of the texts."""

import numpy as np
import pandas as pd

from actstore.extract import add_activations, extract_activations


def planted_texts(model, path, lengths, *, width=16, strength=5.0, seed=0, **columns):
    """`model` reads ` a` as one token. Returns the store, its rows and its labels."""
    random, labels = np.random.default_rng(seed), np.arange(len(lengths)) // 10 % 2
    texts = [f"{seed}.{n}" + " a" * length for n, length in enumerate(lengths)]
    table = pd.DataFrame({"text": texts, "label": labels, **columns})
    extract_activations(model, table, path, layers=0, where="string == ' a'")
    values = random.standard_normal((sum(lengths), width), np.float32) + 3
    starts = np.cumsum(lengths) - lengths + random.integers(np.array(lengths) - 2)
    values[(starts[labels == 1, None] + np.arange(3)).ravel(), :4] += strength / 2
    return add_activations(values[None], path, name="planted", unit="subword", like="gpt2"), values, labels
