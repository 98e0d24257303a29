"""Defines `attention`, which gives the attention patterns of a few texts. They are computed anew, and never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.causal.figures import attention_figure
from actstore.causal.settings import CausalSettings
from actstore.corpus.load import Data, apply_context_and_limit, read_corpus
from actstore.messages import ActstoreError, format_bytes, require_choice, without_repeated_notices
from actstore.models.choosing import one_model
from actstore.models.memory.capacity import Workload
from actstore.models.structure.layers import wanted_points
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window, Windows
from actstore.options import Numbers, parse_numbers
from actstore.points import are_head_names, head_name, parse_head_names
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

if TYPE_CHECKING:
    import xarray as xr

    from actstore.models.loaded import LoadedModel
    from actstore.models.sources import ModelSource

MAX_TEXTS = 1000
_WORKING_COPIES = 3  # of one layer's pattern, while its softmax is computed


@singular_or_plural
def attention(
    model: Any,
    texts: Data,
    layers: Numbers | None = None,
    heads: Any = None,
    *,
    out: Location | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> list[xr.DataArray]:
    """Return each text's attention weights, as a `(layer, head, query, key)` array that is labelled with its tokens.

    Args:
        model: A model, given as for `extract_activations`.
        texts: A few texts or chats, as `load_corpus` takes them.
        layers: Layer numbers, from 1 as for the component `attn`. Default: all.
        heads: Head numbers, or names as in papers, such as `"9.9"`, which also choose their layers. Default: all.
        out: A `.png`, `.pdf` or `.svg` file to draw the patterns in.
        **settings: `limit`, and how to read files, load the model and where to run, as in `ExtractSettings`.
    """
    options = CausalSettings(**settings)
    if out is not None:
        require_choice("file ending", Path(out).suffix.lower(), (".png", ".pdf", ".svg"))
    if are_head_names(heads):
        heads_by_layer = parse_head_names(heads)
        layers = list(heads_by_layer) if layers is None else layers
        heads = [head for numbers in heads_by_layer.values() for head in numbers]
    with without_repeated_notices():
        corpus = apply_context_and_limit(read_corpus(texts, options, options.limit), "text", options.limit)
        if len(corpus.texts) > MAX_TEXTS:
            raise ActstoreError(
                f"attention takes at most {MAX_TEXTS:,} texts, not {len(corpus.texts):,}. Give `limit`."
            )
        source = one_model(model, options, tokenizer)
        from actstore.models.opening import open_model  # not before now, since it imports PyTorch

        if source.backend != "hf" or not source.architecture.heads:
            raise ActstoreError("attention needs a transformers model that has attention heads.")
        all_heads = range(source.architecture.heads)
        head_numbers = list(all_heads) if heads is None else parse_numbers("heads", heads)
        for head in head_numbers:
            require_choice("head", head, all_heads)
        n_layers = len(wanted_points({"attn": source.layers_of("attn")}, layers))
        alignment = source.align(corpus)
        lengths = np.bincount(alignment.tokens["text"], minlength=len(corpus.texts))
        _require_room(source, lengths, n_layers * len(head_numbers))
        windows: Windows = source.windows(alignment)

        with open_model(source, Workload(source.architecture.width, int(lengths.max()))) as opened:
            tokens = np.arange(len(alignment.tokens))
            trial = opened.run_trial(windows, tokens, components=["attn"], layers=layers)
            layer_numbers = [layer for _, layer in trial.points]
            arrays = []
            for window in windows.holding(tokens):
                weights = opened.engine.call(partial(_weights, window, layer_numbers, head_numbers))
                arrays.append(_labelled(weights, source, window, layer_numbers, head_numbers))
    if out is not None:
        attention_figure(arrays, Path(out))
    return arrays


def _require_room(source: ModelSource, lengths: np.ndarray, n_heads_kept: int) -> None:
    """Refuse a text that the model cannot read in one piece, or whose patterns would not fit in memory."""
    if not lengths.all() or lengths.max() > source.max_length:
        text = int(lengths.argmax() if lengths.all() else lengths.argmin())
        raise ActstoreError(
            f"Text {text} has {lengths[text]:,} tokens, and the model takes 1 to {source.max_length:,}."
        )
    architecture = source.architecture
    hardware = source.survey()
    # transformers keeps every layer's pattern until the pass ends.
    pass_bytes = 4 * (architecture.n_layers + _WORKING_COPIES) * (architecture.heads or 1) * int(lengths.max()) ** 2
    kept_bytes = 4 * n_heads_kept * int(np.square(lengths.astype(np.int64)).sum())
    needs = [(pass_bytes + kept_bytes, hardware.host_bytes)]
    if hardware.gpu is not None:
        needs = [(pass_bytes, hardware.gpu_bytes), (kept_bytes, hardware.host_bytes)]
    for needed, free in needs:
        if needed > free:
            shorter = math.floor(lengths.max() * math.sqrt(free / needed))
            raise ActstoreError(
                f"The attention of texts of up to {lengths.max():,} tokens takes {format_bytes(needed)}, and "
                f"{format_bytes(free)} is free. Give texts of under {shorter:,} tokens, or fewer texts."
            )


def _weights(window: Window, layers: Sequence[int], heads: Sequence[int], model: LoadedModel) -> np.ndarray:
    """Run one text, and return its `(layer, head, query, key)` weights. This runs where the model is loaded."""
    import torch

    runner: Any = model.runner
    with model.running(), torch.inference_mode(), _eager_attention(runner.model):
        output = runner.root(**runner.inputs(Batch.of([[window]])), output_attentions=True)
    patterns = [pattern for pattern in getattr(output, "attentions", None) or () if torch.is_tensor(pattern)]
    with_attention = [layer for layer, block in enumerate(runner.blocks, start=1) if not block.lacks("attn")]
    shape = (1, runner.architecture.heads, len(window), len(window))
    if len(patterns) != len(with_attention) or any(pattern.shape != shape for pattern in patterns):
        model_type = runner.architecture.model_type
        raise ActstoreError(f"transformers does not give a {model_type} model's attention as one weight for each pair.")
    return np.stack([patterns[with_attention.index(layer)][0, list(heads)].float().cpu().numpy() for layer in layers])


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """Switch a model to the one implementation of attention that returns its weights, until the block ends."""
    previous = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(previous)


def _labelled(
    weights: np.ndarray, source: ModelSource, window: Window, layers: Sequence[int], heads: Sequence[int]
) -> xr.DataArray:
    """Label one text's weights with their layers, their heads' names, and their tokens and positions."""
    import xarray as xr

    tokens = [source.tokenizer.decode([token_id]) for token_id in window.ids.tolist()]
    coordinates = {
        "layer": list(layers),
        "head": list(heads),
        "name": (("layer", "head"), [[head_name(layer, head) for head in heads] for layer in layers]),
        "query": tokens,
        "key": tokens,
        "query_position": ("query", np.arange(len(tokens))),
        "key_position": ("key", np.arange(len(tokens))),
    }
    dims = ("layer", "head", "query", "key")
    return xr.DataArray(weights, coordinates, dims, name="attention", attrs={"model": source.label})
