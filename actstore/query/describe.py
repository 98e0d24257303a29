"""Describes what a store holds as plain data, for `Store.info`, `actstore info` and the service's catalogue."""

from collections import Counter
from copy import deepcopy
from typing import Any

import numpy as np

from actstore.corpus.tables import MODEL_INPUT_TABLES
from actstore.query.selecting.segments import outline_of
from actstore.query.selecting.selection import choose_models
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import packing_errors
from actstore.store.corpus.manifest import Manifest, Needed
from actstore.tasks.overview import describe_tasks

COMPONENT_MEANINGS = {
    "resid": "layer 0 enters the first block; layer l leaves block l (TransformerLens's blocks.{l-1}.hook_resid_post)",
    "attn": "each head's output before the output projection, side by side",
    "attn_out": "what attention adds to the residual stream",
    "mlp_out": "what the MLP adds to the residual stream",
    "resid_mid": "the residual stream after attention, to which the MLP adds",
    "mlp_hidden": "the MLP's neurons, as they enter its output projection",
    "router": "the logit of each expert, before any softmax, sigmoid or balancing bias",
    "logprob": "each token's log-probability after the tokens before it",
    "entropy": "of the distribution that each token was predicted from",
}


def describe(source: StoreSource) -> dict[str, Any]:
    """Describe a store's corpus, its tasks and each of its models."""
    manifest = source.manifest()
    plans = choose_models(source, None) if source.labels() else []
    texts_by_split = Counter[str]()
    words_per_text = Counter[int]()
    for group in manifest.groups():
        corpus = manifest.corpus(group, source.read_segments, Needed(["split"], ["text"]))
        texts_by_split.update(corpus.texts["split"].value_counts(sort=False).to_dict())
        words_per_text.update(_histogram(np.bincount(corpus.words["text"], minlength=len(corpus.texts))))
    first_texts = manifest.first_texts
    texts_per_addition = [int(first_texts[added.stop] - first_texts[added.start]) for added in manifest.additions]
    return {
        "store": source.location,
        "format_version": source.format_version(),
        "corpus": {
            "name": manifest.name,
            "identity": manifest.state,
            "texts": int(first_texts[-1]),
            "words": int(manifest.first_words[-1]),
            "additions": texts_per_addition,
            "splits": {name: count for name, count in texts_by_split.items() if name and count},
            "words_per_text": _summary_statistics(words_per_text),
            "text_columns": list(manifest.kinds["text_labels"]),
            "word_columns": list(manifest.kinds["word_labels"]),
        },
        "tasks": _describe_tasks(source, manifest),
        "models": {plan.label: deepcopy(_describe_model(source, manifest, plan)) for plan in plans},
    }


def _describe_tasks(source: StoreSource, manifest: Manifest) -> dict[str, Any]:
    """Describe the tasks that the annotations allow. The words are read only if words or spans have labels."""
    span_names = [name for name in manifest.span_names if name not in MODEL_INPUT_TABLES]
    needed = Needed(manifest.kinds["text_labels"], (), span_names)
    if span_names or manifest.kinds["word_labels"]:
        needed |= Needed(words=manifest.everything.words)
    return describe_tasks(source.corpus(needed), outline_of(source))


def _describe_model(source: StoreSource, manifest: Manifest, plan: ModelPlan) -> dict[str, Any]:
    """Describe one model's progress, tokenisation, settings and components."""
    progress = source.progress(plan)
    groups = manifest.groups(range(len(plan.segments)))
    tokens_per_word = Counter[int]()
    for group in groups:
        words = source.read_segments(plan.table(manifest, "words"), group, None)
        tokens_per_word.update(_histogram((words["stop_token"] - words["first_token"]).to_numpy()))
    n_words = tokens_per_word.total()
    n_split_words = n_words - tokens_per_word[0] - tokens_per_word[1]
    first_group_tokens = source.read_segments(plan.table(manifest, "tokens"), groups[0], None)
    n_tokens = plan.first_tokens[-1] or len(first_group_tokens)  # a plan of one segment need not record the count
    n_texts_lacking = int(manifest.first_texts[-1] - manifest.first_texts[len(plan.segments)])
    return {
        "complete": progress.partitions == plan.n_partitions and not n_texts_lacking,
        "texts_lacking": n_texts_lacking,
        "partitions": plan.n_partitions,
        "partitions_done": progress.partitions,
        "rows": plan.n_rows,
        "bytes": progress.bytes,
        "tokens": n_tokens,
        "token_columns": list(first_group_tokens),
        "tokens_per_word": {**_summary_statistics(tokens_per_word), "share_split": n_split_words / max(n_words, 1)},
        "words_without_token": tokens_per_word[0],
        "revision": plan.revision,
        "step": plan.step,
        "recipe": plan.recipe.as_json(),
        "provenance": plan.provenance.as_json(),
        "components": {
            name: {
                "layers": component.layers,
                "width": component.width,
                "heads": component.heads,
                "dtype": component.dtype,
                "sparse": component.sparse,
                "error": packing_errors(plan, progress).get(name),
                "meaning": _meaning_of(plan, name),
            }
            for name, component in plan.components.items()
        },
    }


def _meaning_of(plan: ModelPlan, component: str) -> str:
    """Say in a few words what one of a model's components holds."""
    autoencoder = plan.provenance.autoencoder
    if not autoencoder:
        return COMPONENT_MEANINGS.get(component, f"from the {plan.recipe.backend} backend")
    reads = autoencoder["reads"]
    explained = autoencoder.get("variance_explained")
    fit = "" if explained is None else f", with {explained:.1%} of the variance explained"
    return f"an autoencoder's features of {reads['model']}'s {reads['component']}{fit}"


def _histogram(numbers: np.ndarray) -> dict[int, int]:
    """Count how often each of some non-negative integers occurs."""
    return {number: count for number, count in enumerate(np.bincount(numbers).tolist()) if count}


def _summary_statistics(histogram: Counter[int]) -> dict[str, float]:
    """Return the mean, median, minimum and maximum of the counted numbers. All are 0 if there are none."""
    numbers, counts = np.array(sorted(histogram.items()) or [(0, 1)]).T
    total = counts.sum()
    middle = np.searchsorted(np.cumsum(counts), [(total - 1) // 2, total // 2], side="right")
    return {
        "mean": float(np.average(numbers, weights=counts)),
        "median": float(numbers[middle].mean()),
        "min": int(numbers[0]),
        "max": int(numbers[-1]),
    }
