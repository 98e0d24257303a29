"""Continues prompts with transformers' own `generate`. A reply does not depend on what else is in its batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import LogitsProcessorList, TopPLogitsWarper

from actstore.messages import ActstoreError
from actstore.models.loaded import LoadedModel, PendingBatch
from actstore.models.running.engines import OnResult
from actstore.models.text.batching import Batch, Batching, Change

_MOST_ROWS = 256
_CACHED_PER_BATCH_TOKEN = 4  # a token in the cache takes far less memory than one that is being run
_RULES_THAT_COUNT_PADDING = (
    "min_length",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "forced_bos_token_id",
)


class GenerationRequest(NamedTuple):
    key: str
    ids: list[int]
    seed: int
    edited: np.ndarray  # the edits' bits, for the prompt and the longest reply


class Reply(NamedTuple):
    ids: list[int]
    stop_reason: str


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    tokenizer_end: int | None  # for a model that names no end-of-sequence token
    changes: Sequence[Change]


def batch_requests(
    requests: Sequence[GenerationRequest], new_tokens: int, batching: Batching, n_workers: int
) -> Iterator[list[GenerationRequest]]:
    """Prompts are padded only for a model that has shown, by packing, that it honours masks and positions."""
    rows: list[GenerationRequest] = []
    most_rows = min(_MOST_ROWS, -(-len(requests) // n_workers))
    for request in sorted(requests, key=lambda request: -len(request.ids)):
        longest, count = len((rows or [request])[0].ids), len(rows) + 1
        may_pad = batching.pack_widths and all(longest + new_tokens <= switch for switch in batching.length_switches)
        tokens = _batch_tokens_of(count, longest, new_tokens)
        if rows and (
            count > most_rows or tokens > batching.batch_tokens or (len(request.ids) < longest and not may_pad)
        ):
            yield rows
            rows = []
        rows.append(request)
    if rows:
        yield rows


def generate_batches(
    sampling: Sampling,
    batching: Batching,
    model: LoadedModel,
    batches: Iterable[Sequence[GenerationRequest]],
    report: OnResult,
) -> None:
    """Report the replies of each batch, by their requests' keys."""
    runner: Any = model.runner
    if not runner.model.can_generate():
        raise ActstoreError(f"A {type(runner.model).__name__} cannot generate. Give a causal language model.")
    if _counts_padding(runner.model.generation_config):
        batching = replace(batching, pack_widths=())
    for requests in batches:
        left = {request.key: request for request in requests}
        model.run_batches(partial(_steps_left, sampling, batching, runner, left, report), batching.batch_tokens)


def _steps_left(
    sampling: Sampling,
    batching: Batching,
    runner: Any,
    left: dict[str, GenerationRequest],
    report: OnResult,
    batch_tokens: int,
) -> Iterator[PendingBatch]:
    def answer(requests: list[GenerationRequest]) -> None:
        with torch.inference_mode():
            replies = _generate(sampling, runner, requests)
        report({request.key: reply for request, reply in zip(requests, replies, strict=True)})
        for request in requests:
            del left[request.key]

    smaller = replace(batching, batch_tokens=batch_tokens)
    for requests in batch_requests(list(left.values()), sampling.max_new_tokens, smaller, n_workers=1):
        n_tokens = _batch_tokens_of(len(requests), len(requests[0].ids), sampling.max_new_tokens)
        yield PendingBatch(partial(answer, requests), n_tokens, can_shrink=len(requests) > 1)


def _batch_tokens_of(n_rows: int, longest_prompt: int, new_tokens: int) -> int:
    """Return the size of a forward pass that takes as much memory as generating for these prompts."""
    return n_rows * max(longest_prompt, math.ceil((longest_prompt + new_tokens) / _CACHED_PER_BATCH_TOKEN))


def _counts_padding(config: Any) -> bool:
    """Tell whether a generation config has a rule that would take a prompt's padding for part of it."""
    return any(getattr(config, name, None) for name in _RULES_THAT_COUNT_PADDING)


def end_ids(config: Any, fallback: int | None = None) -> list[int]:
    given = fallback if config.eos_token_id is None else config.eos_token_id
    return [] if given is None else np.ravel(given).tolist()


def _generate(sampling: Sampling, runner: Any, requests: Sequence[GenerationRequest]) -> list[Reply]:
    lengths = np.array([len(request.ids) for request in requests])
    padding, ends = lengths.max() - lengths, end_ids(runner.model.generation_config, sampling.tokenizer_end)
    # Padded with a token that the prompt has anyway, since a repetition penalty counts padding too.
    ids = np.stack([np.pad(request.ids, (n, 0), "edge") for request, n in zip(requests, padding, strict=True)])
    edited = np.stack([np.pad(request.edited, (n, 0)) for request, n in zip(requests, padding, strict=True)])
    reached = iter(range(ids.shape[1], edited.shape[1]))

    def attach(shape: tuple[int, int], _: Any) -> ExitStack:
        stop = next(reached)
        return runner.attached(
            replace(Batch.blank(shape), edited=edited[:, stop - shape[1] : stop], changes=sampling.changes), (), None
        )

    with runner.in_each_pass(attach):
        sequences = runner.model.generate(
            input_ids=torch.as_tensor(ids, device=runner.device),
            attention_mask=torch.as_tensor(np.arange(ids.shape[1]) >= padding[:, None], device=runner.device).long(),
            logits_processor=LogitsProcessorList([_Sampler(sampling, [request.seed for request in requests])]),
            max_new_tokens=sampling.max_new_tokens,
            max_length=None,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
        )
    replies = []
    for row in sequences[:, ids.shape[1] :].tolist():
        end = next((place for place, id in enumerate(row) if id in ends), None)
        replies.append(Reply(row, "length") if end is None else Reply(row[: end + 1], "stop"))
    return replies


class _Sampler:
    """Adds Gumbel noise from each row's own seed, so that the greedy choice is a sample."""

    def __init__(self, sampling: Sampling, seeds: Sequence[int]) -> None:
        self._sampling, self._seeds = sampling, seeds
        self._generators: list[torch.Generator] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.sum(1).isnan().any():
            raise ActstoreError("The model's output holds NaN. Try a weaker edit, or --compute-dtype float32.")
        if not self._sampling.temperature:
            return scores
        scores = scores / self._sampling.temperature
        if self._sampling.top_p < 1:
            scores = TopPLogitsWarper(self._sampling.top_p)(ids, scores)
        self._generators = self._generators or [torch.Generator(scores.device).manual_seed(n) for n in self._seeds]
        noise = torch.stack(
            [torch.rand(scores.shape[1], generator=own, device=scores.device) for own in self._generators]
        )
        return scores - noise.clamp_(min=1e-20).log_().neg_().log_()
