"""Has a model write replies under each edit, under its random control and under none, all from the same seeds.

They go to `replies.csv`, each with its loss under the unedited model. A reply that this model finds very unlikely is a
sign that the edit has damaged it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output
from actstore.causal.edit_sweeps import UNEDITED_COLUMNS, PlannedEdits, controls_of, edit_columns, plan_edits
from actstore.causal.inputs import ModelInput
from actstore.causal.reply_figures import reply_figures, reply_listings, reply_verdicts
from actstore.causal.session import Session
from actstore.causal.settings import InterventionSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.replies import prompt_and_reply, with_replies
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.models.editing import BoundEdit
from actstore.models.edits import Edit
from actstore.models.text.windows import Window
from actstore.results.ledger import digest
from actstore.results.view import Results

if TYPE_CHECKING:
    from actstore.causal.requests import Requests
    from actstore.models.running.generating import Reply

_REPLIES_PER_JOB = 2000  # each job is recorded on its own, so an interrupted command loses no more


class _Variant(NamedTuple):
    """The model under one edit, under one control or under neither."""

    columns: dict[str, Any]  # those that identify its rows
    change: BoundEdit | None


class SteeredReplies(Analysis[list[BoundEdit]]):
    """The analysis behind `intervene --generate`. Its results are planned as those of `Interventions` are."""

    name = "replies"
    title = "Replies"
    table = "replies"
    settings_type = InterventionSettings
    has_cluster = True
    settings: InterventionSettings

    def __init__(
        self, session: Session, asked: Requests, edits: Sequence[Edit], settings: InterventionSettings
    ) -> None:
        from actstore.models.checking.trial import bound_edits

        self.settings = settings
        self._session = session
        self._asked = asked
        self._edits = bound_edits(session.source, session.trial, edits)

    def planned_results(self) -> list[PlannedEdits]:
        settings: dict[str, Any] = {"generate": self.settings.generate}
        if self.settings.temperature:
            settings |= {"temperature": self.settings.temperature, "top_p": self.settings.top_p}
        if not self.settings.controls:
            settings["controls"] = 0
        requests = [(request.ids, request.edited.tolist()) for request in self._asked.requests]
        return plan_edits(self._session, self.name, self._edits, settings, digest([requests, self._asked.rules]))

    def jobs(self, missing: Sequence[PlannedEdits], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Share out the results among jobs. Within one, the replies under all edits share their batches."""
        groups: list[list[_Variant]] = [[]]
        for result in missing:
            if len(groups[-1]) * len(self._asked.requests) >= _REPLIES_PER_JOB:
                groups.append([])
            groups[-1] += self._variants(result)
        for variants in groups:
            yield Job(partial(self._write_replies, variants), uses_every_core=True), self._record

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        return reply_verdicts(rows)

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        return reply_figures(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return reply_listings(rows)

    def _variants(self, result: PlannedEdits) -> list[_Variant]:
        """List each edit of a result, followed by its first random control."""
        key = result.keys[0]
        if not result.subject:
            return [_Variant({**key, **UNEDITED_COLUMNS, "control": ""}, None)]
        variants = []
        for bound in result.subject:
            columns = key | edit_columns(bound.edit)
            variants.append(_Variant({**columns, "control": ""}, bound))
            for control in controls_of(bound, min(self.settings.controls, 1)):
                variants.append(_Variant({**columns, "control": "random"}, control))
        return variants

    def _write_replies(self, variants: Sequence[_Variant]) -> pd.DataFrame:
        """Generate each variant's reply to each prompt, and return their rows of the table."""
        from actstore.models.running.generating import Sampling, generate_replies

        session = self._session
        prompts = self._asked.requests
        requests = []
        for number, variant in enumerate(variants):
            requests += [request._replace(key=f"{number} {request.key}", change=variant.change) for request in prompts]
        decoding = self.settings.decoding
        sampling = Sampling(decoding.max_new_tokens, decoding.temperature, decoding.top_p, session.source.tokenizer, ())
        by_key: dict[str, Reply] = {}
        generate_replies(session.engine, session.n_workers, sampling, session.batching, requests, by_key.update)
        replies = [by_key[request.key] for request in requests]
        losses = self._losses([request.ids for request in requests], replies)

        tables = []
        for number, variant in enumerate(variants):
            own = slice(number * len(prompts), (number + 1) * len(prompts))
            reply_ids = [reply.ids for reply in replies[own]]
            corpus = with_replies(self._asked.prompts, [()] * len(prompts), reply_ids, session.source.vocabulary)
            columns = {"text": np.arange(len(prompts)), **prompt_and_reply(corpus), "loss": losses[own]}
            columns["n_tokens"] = list(map(len, reply_ids))
            columns["stop_reason"] = [reply.stop_reason for reply in replies[own]]
            tables.append(pd.DataFrame(variant.columns | columns))
        return pd.concat(tables, ignore_index=True)

    def _losses(self, prompt_ids: Sequence[list[int]], replies: Sequence[Reply]) -> np.ndarray:
        """Return each reply's mean loss per token under the unedited model. Equal replies are run only once."""
        from actstore.causal.measures import measure_loss

        numbers: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        number_of_reply = [
            numbers.setdefault((tuple(ids), tuple(reply.ids)), len(numbers))
            for ids, reply in zip(prompt_ids, replies, strict=True)
        ]
        inputs = [_input_of_reply(number, prompt, reply) for (prompt, reply), number in numbers.items()]
        sums = self._session.measure_by_text(measure_loss, inputs)
        return sums[number_of_reply] / [len(reply.ids) for reply in replies]

    def _record(self, table: pd.DataFrame) -> Output:
        return Output({self.table: [table]})


def inputs_of_longest_replies(asked: Requests, n_tokens: int) -> list[ModelInput]:
    """Return an input for each prompt with a placeholder reply of full length, to plan memory and run the trial on."""
    inputs = []
    for number, request in enumerate(asked.requests):
        model_input = _input_of_reply(number, request.ids, request.ids[-1:] * n_tokens)
        inputs.append(replace(model_input, window=replace(model_input.window, edited=request.edited[:-1])))
    return inputs


def _input_of_reply(number: int, prompt: Sequence[int], reply: Sequence[int]) -> ModelInput:
    """Return the input that predicts each token of a reply from its prompt and the reply so far."""
    ids = np.array([*prompt, *reply[:-1]])
    positions = np.arange(len(ids))
    targets = np.stack([positions[len(prompt) - 1 :], reply], axis=1)
    return ModelInput(number, Window(ids, np.zeros(len(ids), int)), positions, targets, np.zeros((0, 3), int))
