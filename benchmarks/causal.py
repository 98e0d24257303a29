"""A sweep of interventions and exact patching in GPT-2, against loops written as TransformerLens advises.

TransformerLens has its model loaded already. All give the same numbers.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

from actstore.causal import Add, intervene, patch
from actstore.models.finding.names import hub_id
from benchmarks.harness import Bench, print_comparison, timed

MODEL, LAYERS, STRENGTHS = "gpt2", range(1, 13), (-4, -2, 1, 2, 4)
_NAMES = [("Mary", "John"), ("Alice", "Tom"), ("Sarah", "David"), ("Laura", "Paul")]
_STORY = "When {} and {} got to the library, {} gave a book to"


def run(bench: Bench) -> None:
    rows = [
        (_STORY.format(*names, giver), _STORY.format(*names, taker), f" {taker}", f" {giver}")
        for names in bench.size(_NAMES, _NAMES[:1])
        for giver, taker in (names, names[::-1])
    ]
    pairs = pd.DataFrame(rows, columns=["text", "corrupted", "answer", "distractor"])
    name = bench.model(MODEL)
    model, lens = transformers.AutoModelForCausalLM.from_pretrained(name), lens_model(name)
    vectors = torch.randn(len(LAYERS), model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    sweeps = {
        "actstore, with loading": partial(_sweep, name, pairs, vectors),
        "actstore, given a loaded model": partial(_sweep, model, pairs, vectors),
        "TransformerLens, run_with_hooks": partial(_sweep_with_lens, lens, pairs, vectors),
    }
    _compare(bench, f"{len(LAYERS)} layers x {len(STRENGTHS)} strengths: logit_diff, kl and loss", sweeps)
    patches = {
        "actstore, with loading": partial(_patch, name, pairs),
        "TransformerLens, run_with_hooks": partial(patch_with_lens, lens, pairs),
    }
    _compare(bench, "Exact patching of resid by layer and position", patches)


def _compare(bench: Bench, title: str, contenders: dict[str, Any]) -> None:
    numbers: list[np.ndarray] = []
    timers = {name: partial(timed, lambda act=act: numbers.append(act())) for name, act in contenders.items()}
    print_comparison(title, bench.medians(timers))
    print(f"  their numbers differ by at most {np.ptp(numbers, axis=0).max():.0e}")


def _sweep(model: Any, prompts: pd.DataFrame, vectors: torch.Tensor) -> np.ndarray:
    edits = [Add(vectors[layer - 1], layer, strength) for layer in LAYERS for strength in STRENGTHS]
    table = intervene(model, prompts, edits, controls=0, bos=True).table("interventions")
    return table.dropna(subset="layer").sort_values(["layer", "strength"])[["logit_diff", "kl", "loss"]].to_numpy()


def _patch(model: Any, pairs: pd.DataFrame) -> np.ndarray:
    table = patch(model, pairs, layers="0-11", bos=True).table("patching")
    return table.pivot(index="layer", columns="position", values="effect").to_numpy()


def lens_model(name: str) -> Any:
    from transformer_lens import TransformerBridge

    return TransformerBridge.boot_transformers(hub_id(name), device="cpu")


def _logit_diff(lens: Any, prompts: pd.DataFrame) -> Any:
    answers = torch.tensor([list(map(lens.to_single_token, row)) for row in prompts[["answer", "distractor"]].values])
    return lambda logits: -logits[:, -1].gather(1, answers).diff().mean().item()


@torch.no_grad()
def _sweep_with_lens(lens: Any, prompts: pd.DataFrame, vectors: torch.Tensor) -> np.ndarray:
    tokens, logit_diff, rows = lens.to_tokens(prompts["text"].tolist()), _logit_diff(lens, prompts), []
    before = lens(tokens).log_softmax(-1)
    probabilities = before.exp()
    for layer in LAYERS:
        for strength in STRENGTHS:
            add = partial(lambda step, values, hook: values + step, strength * vectors[layer - 1])
            after = lens.run_with_hooks(tokens, fwd_hooks=[(f"blocks.{layer - 1}.hook_out", add)]).log_softmax(-1)
            kl, loss = (
                (probabilities * (before - after)).sum(-1).mean(),
                -after[:, :-1].gather(2, tokens[:, 1:, None]).mean(),
            )
            rows.append([logit_diff(after), kl.item(), loss.item()])
    return np.array(rows)


@torch.no_grad()
def patch_with_lens(lens: Any, pairs: pd.DataFrame) -> np.ndarray:
    """The effect by layer, without the last, and position."""
    clean, corrupted = (lens.to_tokens(pairs[name].tolist()) for name in ("text", "corrupted"))
    names, logit_diff = [f"blocks.{layer}.hook_in" for layer in range(lens.cfg.n_layers)], _logit_diff(lens, pairs)
    logits, cache = lens.run_with_cache(clean, names_filter=names)
    top, bottom = logit_diff(logits), logit_diff(lens(corrupted))

    def patched(name: str, position: int) -> float:
        def restore(values: torch.Tensor, hook: Any) -> torch.Tensor:
            values[:, position] = cache[name][:, position]
            return values

        return logit_diff(lens.run_with_hooks(corrupted, fwd_hooks=[(name, restore)]))

    return (np.array([[patched(name, n) for n in range(clean.shape[1])] for name in names]) - bottom) / (top - bottom)
