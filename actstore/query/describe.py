"""What a store holds, as plain data."""

from dataclasses import asdict
from typing import Any

import numpy as np

from actstore.corpus.tables import TEXT_COLUMNS, WORD_COLUMNS
from actstore.query.selection import choose_models
from actstore.query.source import Source
from actstore.store.plan import ModelPlan
from actstore.store.root import FORMAT_VERSION
from actstore.tasks.overview import describe_tasks

COMPONENT_MEANINGS = {
    "resid": "layer 0 enters the first block; layer l leaves block l (TransformerLens's blocks.{l-1}.hook_resid_post)",
    "attn": "each head's output before the output projection, side by side",
    "attn_out": "what attention adds to the residual stream",
    "mlp_out": "what the MLP adds to the residual stream",
}


def describe(source: Source) -> dict[str, Any]:
    corpus = source.corpus()
    plans = choose_models(source, None) if source.labels() else []
    return {
        "store": source.location,
        "format_version": FORMAT_VERSION,
        "corpus": {
            "name": corpus.name,
            "identity": corpus.identity,
            "texts": len(corpus.texts),
            "words": len(corpus.words),
            "splits": {
                name: int(n) for name, n in corpus.texts["split"].value_counts(sort=False).items() if name and n
            },
            "words_per_text": _spread(np.bincount(corpus.words["text"], minlength=len(corpus.texts))),
            "text_columns": [name for name in corpus.texts if name not in TEXT_COLUMNS],
            "word_columns": [name for name in corpus.words if name not in WORD_COLUMNS],
        },
        "tasks": describe_tasks(corpus),
        "models": {plan.label: _describe_model(source, plan) for plan in plans},
    }


def _describe_model(source: Source, plan: ModelPlan) -> dict[str, Any]:
    progress = source.progress(plan)
    words = source.table(plan, "words")
    tokens_per_word = words["stop_token"] - words["first_token"]
    return {
        "complete": progress.partitions == plan.n_partitions,
        "partitions": plan.n_partitions,
        "partitions_done": progress.partitions,
        "rows": plan.n_rows,
        "bytes": progress.bytes,
        "tokens": len(source.table(plan, "tokens")),
        "token_columns": list(source.table(plan, "tokens")),
        "tokens_per_word": {**_spread(tokens_per_word.to_numpy()), "share_split": float((tokens_per_word > 1).mean())},
        "words_without_token": int((tokens_per_word == 0).sum()),
        "revision": plan.revision,
        "step": plan.step,
        "recipe": asdict(plan.recipe),
        "provenance": plan.provenance,
        "components": {
            name: {
                "layers": component.layers,
                "width": component.width,
                "heads": component.heads,
                "dtype": component.dtype,
                "meaning": COMPONENT_MEANINGS.get(name, f"from the {plan.recipe.backend} backend"),
            }
            for name, component in plan.components.items()
        },
    }


def _spread(counts: np.ndarray) -> dict[str, float]:
    counts = counts if len(counts) else np.zeros(1, int)
    return {
        "mean": float(counts.mean()),
        "median": float(np.median(counts)),
        "min": int(counts.min()),
        "max": int(counts.max()),
    }
