"""Continues prompts with transformers' own `generate`. A reply does not depend on what else is in its batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList, StopStringCriteria, TopPLogitsWarper

from actstore.messages import ActstoreError
from actstore.models.loaded import LoadedModel, PendingBatch
from actstore.models.running.engines import Engine, OnResult
from actstore.models.text.batching import Batch, Batching, Change, ChangeToRows
from actstore.models.text.tokenising import special_ids

_MAX_PROMPTS_PER_BATCH = 256
_CACHED_PER_BATCH_TOKEN = 4  # a token in the cache takes far less memory than one that is being run
_RULES_THAT_COUNT_PADDING = (
    "min_length",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "forced_bos_token_id",
)
# The sampling settings of a generation config are not among these, since `Sampling` replaces them.
_RULES_THAT_CHANGE_REPLIES = (
    *_RULES_THAT_COUNT_PADDING,
    "min_new_tokens",
    "repetition_penalty",
    "encoder_repetition_penalty",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "guidance_scale",
    "stop_strings",
)


class GenerationRequest(NamedTuple):
    """Asks for one reply to one prompt."""

    key: str  # under which the reply is reported
    ids: list[int]  # of the prompt's tokens
    seed: int
    edited: np.ndarray  # for each token of the prompt and of the longest reply, a bit for each filter of the edits
    edited_if_special: np.ndarray  # the same, for a reply's token that turns out to be special and so has no role
    change: Change | None = None  # an edit for this reply alone


class Reply(NamedTuple):
    """The tokens that a model generated, including any end-of-sequence token."""

    ids: list[int]
    stop_reason: str  # `stop` at an end-of-sequence token or a stop string, or `length` at the limit


@dataclass(frozen=True)
class Sampling:
    """How replies are drawn. A temperature of 0 is greedy."""

    max_new_tokens: int
    temperature: float
    top_p: float
    tokenizer: Any
    changes: Sequence[Change]  # the edits to apply in every forward pass


def generate_replies(
    engine: Engine,
    n_workers: int,
    sampling: Sampling,
    batching: Batching,
    requests: Sequence[GenerationRequest],
    on_batch: OnResult,
) -> None:
    """Generate a reply to each request wherever the model is, and pass each batch of them to `on_batch` by key."""
    batches = batch_requests(requests, sampling.max_new_tokens, batching, n_workers)
    engine.work_through(partial(generate_batches, sampling, batching), batches, on_batch)


def batch_requests(
    requests: Sequence[GenerationRequest], new_tokens: int, batching: Batching, n_workers: int
) -> Iterator[list[GenerationRequest]]:
    """Group requests into batches that fit in memory, longest prompt first, and small enough to occupy every worker.

    Prompts of different lengths share a batch only if the model has shown, by packing, that it honours masks and
    positions.
    """
    max_prompts = min(_MAX_PROMPTS_PER_BATCH, math.ceil(len(requests) / n_workers))

    def has_room(batch: list[GenerationRequest], request: GenerationRequest) -> bool:
        longest = len(batch[0].ids)
        n_prompts = len(batch) + 1
        if n_prompts > max_prompts or _equivalent_batch_tokens(n_prompts, longest, new_tokens) > batching.batch_tokens:
            return False
        if len(request.ids) == longest:
            return True
        # Above such a length, the whole batch may get other position embeddings.
        crosses_length_switch = any(longest + new_tokens > switch for switch in batching.length_switches)
        return bool(batching.pack_widths) and not crosses_length_switch

    batch: list[GenerationRequest] = []
    for request in sorted(requests, key=lambda request: -len(request.ids)):
        if batch and not has_room(batch, request):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def generate_batches(
    sampling: Sampling,
    batching: Batching,
    model: LoadedModel,
    batches: Iterable[Sequence[GenerationRequest]],
    on_result: OnResult,
) -> None:
    """Generate replies for each batch, and pass them to `on_result` in a dictionary by their requests' keys."""
    runner: Any = model.runner
    if not runner.model.can_generate():
        raise ActstoreError(f"A {type(runner.model).__name__} cannot generate. Give a causal language model.")
    if _counts_padding(runner.model.generation_config):
        batching = replace(batching, pack_widths=())
    for requests in batches:
        left = {request.key: request for request in requests}
        model.run_batches(partial(_batches_left, sampling, batching, runner, left, on_result), batching.batch_tokens)


def _batches_left(
    sampling: Sampling,
    batching: Batching,
    runner: Any,
    left: dict[str, GenerationRequest],
    on_result: OnResult,
    batch_tokens: int,
) -> Iterator[PendingBatch]:
    """Yield batches of `batch_tokens` for the requests in `left`. Running one removes its requests from `left`."""

    def answer(requests: list[GenerationRequest]) -> None:
        with torch.inference_mode():
            replies = _generate(sampling, runner, requests)
        on_result({request.key: reply for request, reply in zip(requests, replies, strict=True)})
        for request in requests:
            del left[request.key]

    smaller = replace(batching, batch_tokens=batch_tokens)
    for requests in batch_requests(list(left.values()), sampling.max_new_tokens, smaller, n_workers=1):
        n_tokens = _equivalent_batch_tokens(len(requests), len(requests[0].ids), sampling.max_new_tokens)
        yield PendingBatch(partial(answer, requests), n_tokens, can_shrink=len(requests) > 1)


def _equivalent_batch_tokens(n_rows: int, longest_prompt: int, new_tokens: int) -> int:
    """Return the size of a forward pass that takes as much memory as generating for these prompts."""
    return n_rows * max(longest_prompt, math.ceil((longest_prompt + new_tokens) / _CACHED_PER_BATCH_TOKEN))


def _counts_padding(config: Any) -> bool:
    """Tell whether a generation config has a rule that would take a prompt's padding for part of it."""
    return any(getattr(config, name, None) for name in _RULES_THAT_COUNT_PADDING)


def rules_of(config: Any, tokenizer: Any) -> dict[str, Any]:
    """Return the entries of a generation config that can change a reply, leaving out those at their defaults."""
    if config is None:
        return {}
    rules = {name: value for name, value in config.to_diff_dict().items() if name in _RULES_THAT_CHANGE_REPLIES}
    rules["eos_token_id"] = sorted(end_ids(config, tokenizer))
    return dict(sorted(rules.items()))


def end_ids(config: Any, tokenizer: Any = None) -> list[int]:
    """List the end-of-sequence ids of a generation config. As on a server, those of a given tokenizer count too."""
    ids = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)
    return list(dict.fromkeys(ids))


def _generate(sampling: Sampling, runner: Any, requests: Sequence[GenerationRequest]) -> list[Reply]:
    """Generate a reply to each request in one batch, padded on the left, applying the edits in every forward pass."""
    config = runner.model.generation_config
    lengths = np.array([len(request.ids) for request in requests])
    padding = lengths.max() - lengths
    eos_ids = end_ids(config, sampling.tokenizer)
    # Padded with a token that the prompt has anyway, since a repetition penalty counts padding too.
    ids = np.stack([np.pad(request.ids, (n, 0), "edge") for request, n in zip(requests, padding, strict=True)])
    edited = _padded_on_left([request.edited for request in requests], padding)
    edited_if_special = _padded_on_left([request.edited_if_special for request in requests], padding)
    specials = special_ids(sampling.tokenizer) if (edited != edited_if_special).any() else []
    changes = [*sampling.changes, *_own_changes(requests)]
    prompt_length = ids.shape[1]
    length_at_each_pass = iter(range(prompt_length, edited.shape[1]))

    def attach_edits(shape: tuple[int, int], arguments: dict[str, Any]) -> ExitStack:
        """Hook the edits in for one forward pass, whose `(rows, length)` input is the end of the sequences so far."""
        stop = next(length_at_each_pass)
        columns = slice(stop - shape[1], stop)
        bits = edited[:, columns]
        if specials:
            is_special = np.isin(arguments["input_ids"].cpu().numpy(), specials)
            bits = np.where(is_special, edited_if_special[:, columns], bits)
        return runner.attached(replace(Batch.blank(shape), edited=bits, changes=changes), (), None)

    is_prompt = np.arange(prompt_length) >= padding[:, None]
    ends = _ReplyEnds(eos_ids, config.stop_strings, sampling.tokenizer, padding)
    with runner.in_each_pass(attach_edits):
        sequences = runner.model.generate(
            input_ids=torch.as_tensor(ids, device=runner.device),
            attention_mask=torch.as_tensor(is_prompt, device=runner.device).long(),
            logits_processor=LogitsProcessorList([_Sampler(sampling, [request.seed for request in requests])]),
            stopping_criteria=StoppingCriteriaList([ends]),
            stop_strings=None,
            max_new_tokens=sampling.max_new_tokens,
            max_length=None,
            max_time=None,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            eos_token_id=eos_ids or None,
            pad_token_id=eos_ids[0] if eos_ids else 0,
        )
    replies = []
    for row, sequence in enumerate(sequences.tolist()):
        length = ends.lengths.get(row)
        replies.append(Reply(sequence[prompt_length:length], "length" if length is None else "stop"))
    return replies


def _own_changes(requests: Sequence[GenerationRequest]) -> list[Change]:
    """Return each edit that some of a batch's requests have for themselves, as a change to just their rows."""
    rows_by_change: dict[Change, list[int]] = {}
    for row, request in enumerate(requests):
        if request.change:
            rows_by_change.setdefault(request.change, []).append(row)
    return [ChangeToRows(change, np.array(rows)) for change, rows in rows_by_change.items()]


def _padded_on_left(rows: Sequence[np.ndarray], padding: np.ndarray) -> np.ndarray:
    return np.stack([np.pad(row, (n_zeros, 0)) for row, n_zeros in zip(rows, padding, strict=True)])


class _ReplyEnds:
    """A stopping criterion that ends a row at an end token or a stop string, and notes how long the row was then.

    `generate` goes on padding such a row, and that padding could not be told from an end token.
    """

    def __init__(self, eos_ids: list[int], stop_strings: Any, tokenizer: Any, padding: np.ndarray) -> None:
        self.lengths: dict[int, int] = {}  # by row
        self._eos_ids = torch.tensor(eos_ids, dtype=torch.long)
        self._stop_strings = StopStringCriteria(tokenizer, stop_strings) if stop_strings else None
        self._padding = torch.as_tensor(padding)
        self._unknown_id = 2**31  # beyond any vocabulary, so it is part of no stop string

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """Tell which of the `(rows, length)` sequences have just ended."""
        has_ended = torch.isin(ids[:, -1], self._eos_ids.to(ids.device))
        if self._stop_strings:
            is_padding = torch.arange(ids.shape[1]) < self._padding[:, None]
            has_ended |= self._stop_strings(ids.masked_fill(is_padding.to(ids.device), self._unknown_id), scores)
        for row in has_ended.nonzero().flatten().tolist():
            self.lengths.setdefault(row, ids.shape[1])
        return has_ended


class _Sampler:
    """A logits processor that samples by the Gumbel-max trick: it adds noise, so that the greedy choice is a sample.

    Each row's noise comes from its own seed, so a reply does not depend on the rest of its batch.
    """

    def __init__(self, sampling: Sampling, seeds: Sequence[int]) -> None:
        self._sampling = sampling
        self._seeds = seeds
        self._generators: list[torch.Generator] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Apply the temperature, top-p and noise to `(rows, vocabulary)` logits. A temperature of 0 leaves them."""
        if scores.sum(1).isnan().any():
            raise ActstoreError("The model's output holds NaN. Try a weaker edit, or --compute-dtype float32.")
        if not self._sampling.temperature:
            return scores
        scores = scores / self._sampling.temperature
        if self._sampling.top_p < 1:
            scores = TopPLogitsWarper(self._sampling.top_p)(ids, scores)
        if not self._generators:
            self._generators = [torch.Generator(scores.device).manual_seed(seed) for seed in self._seeds]
        uniform = torch.stack(
            [torch.rand(scores.shape[1], generator=generator, device=scores.device) for generator in self._generators]
        )
        return scores - uniform.clamp_(min=1e-20).log_().neg_().log_()  # Gumbel noise is -log(-log(uniform))
