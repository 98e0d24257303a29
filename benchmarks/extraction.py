"""Every `resid` layer of a real model on the CPU: actstore to a durable store, the others only to memory."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from actstore.corpus import Corpus, load_corpus
from actstore.extract import execution, extract_activations
from actstore.models.kernels import fuse_activation, use_fast_kernels
from benchmarks.harness import Bench, print_comparison, timed

BATCH = 32
_BARE_LENGTH, _BARE_ROWS = 128, 16


def run(bench: Bench) -> None:
    corpus = load_corpus(bench.gum)
    # Runs of consecutive sentences from all over the corpus, so that batches are padded as they would be in all of it.
    starts = np.linspace(0, len(corpus.texts) - BATCH, bench.batches).astype(int)
    corpus = corpus.keep_texts(np.isin(np.arange(len(corpus.texts)), starts[:, None] + np.arange(BATCH)))
    transformers.logging.set_verbosity_error()
    for name in bench.models:
        _compare(bench, bench.model(name), corpus)


@contextmanager
def timing_extraction() -> Iterator[list[float]]:
    """Collect the seconds of extractions, from each one's first batch to its last completion record."""
    times, write = [], execution.write_partition_groups

    def timed_write(*arguments: Any) -> None:
        times.append(timed(lambda: write(*arguments)))

    with patch.object(execution, "write_partition_groups", timed_write):
        yield times


def time_extraction(bench: Bench, model: Any, corpus: Corpus, **settings: Any) -> float:
    with bench.scratch() as folder, timing_extraction() as times:
        extract_activations(model, corpus, folder / "store.zarr", **settings)
    return sum(times)


@torch.inference_mode()
def bare_forward(model: Any, ids: torch.Tensor, rows: int = _BARE_ROWS) -> None:
    """As many tokens, in full rows: no padding, no hooks, no head, no cache, and nothing kept."""
    whole = len(ids) // _BARE_LENGTH * _BARE_LENGTH
    for batch in (*ids[:whole].view(-1, _BARE_LENGTH).split(rows), ids[None, whole:]):
        if batch.numel():
            model(input_ids=batch, use_cache=False)
    if ids.is_cuda:
        torch.cuda.synchronize()


def _compare(bench: Bench, name: str, corpus: Corpus) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    texts = corpus.texts["text"].tolist()
    encoded = tokenizer(texts)["input_ids"]
    ids = torch.tensor([token for text in encoded for token in text])

    def padded(order: Any) -> list[Any]:
        batches = np.reshape(order, (-1, BATCH))
        return [tokenizer([texts[text] for text in batch], padding=True, return_tensors="pt") for batch in batches]

    in_order, by_length = padded(range(len(texts))), padded(np.argsort([len(text) for text in encoded]))
    others: dict[str, Callable[[], object]] = {
        "bare forward pass": partial(bare_forward, model, ids),
        "bare forward pass with actstore's kernels": partial(bare_forward, _with_kernels(name), ids),
        "output_hidden_states, padded batches of 32": partial(_hidden_states, model, in_order),
        "output_hidden_states, sorted by length": partial(_hidden_states, model, by_length),
    }
    if bench.peers:
        others["TransformerLens, padded batches of 32"] = _lens(name, model.config.num_hidden_layers, in_order)
        others["nnsight, padded batches of 32"] = _nnsight(name, in_order)
    bare_forward(model, ids[:1024])
    contenders = {"actstore": partial(time_extraction, bench, name, corpus, gpus="none")}
    seconds = bench.medians(contenders | {label: partial(timed, action) for label, action in others.items()})
    blocks = model.get_submodule(_path_of_blocks(model))
    operations = 2 * len(ids) * sum(weight.numel() for weight in blocks.parameters())
    ideal = operations / bench.torch_matmul_rate
    print_comparison(
        f"Extraction: {name}, {len(texts)} sentences, {len(ids):,} tokens",
        seconds,
        lambda time: f"{len(ids) / time:5.0f} tokens/s, {ideal / time:.0%} of matrix multiply",
    )


def _with_kernels(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    fuse_activation(config)
    model = transformers.AutoModel.from_pretrained(name, config=config, dtype=torch.float32).eval()
    use_fast_kernels(model)
    return model


@torch.inference_mode()
def _hidden_states(model: Any, batches: list[Any]) -> None:
    for batch in batches:
        states = model(**batch, output_hidden_states=True, use_cache=False).hidden_states
        torch.stack([layer[batch["attention_mask"].bool()] for layer in states])


def _lens(name: str, n_layers: int, batches: list[Any]) -> Callable[[], None]:
    from transformer_lens import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device="cpu")
    hooks = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in range(n_layers))]

    @torch.no_grad()
    def extract() -> None:
        for batch in batches:
            mask = batch["attention_mask"]
            _, cache = bridge.run_with_cache(
                batch["input_ids"], attention_mask=mask, names_filter=hooks, stop_at_layer=n_layers
            )
            torch.stack([cache[hook][mask.bool()] for hook in hooks])

    return extract


def _nnsight(name: str, batches: list[Any]) -> Callable[[], None]:
    import nnsight

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    with warnings.catch_warnings(action="ignore"):  # that BERT has modules called `output`
        envoy = nnsight.NNsight(model)
    blocks = envoy.get(_path_of_blocks(model))

    def extract() -> None:
        for batch in batches:
            states = []
            with torch.no_grad(), envoy.trace(**batch, use_cache=False) as tracer:
                states.append(blocks[0].input)
                for block in blocks:
                    states.append(block.output)
                tracer.stop()
            torch.stack([layer[batch["attention_mask"].bool()] for layer in states])

    return extract


def _path_of_blocks(model: torch.nn.Module) -> str:
    return next(path for path, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
