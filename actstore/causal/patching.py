"""Activation patching, which measures how much of the clean answer returns when a corrupted text gets clean values.

A patch replaces one position of one layer or, for `attn`, one head. Its effect is the change that it makes to
`logit_diff`, as a share of the gap between the clean and the corrupted texts. The results go to `patching.csv`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import run_analysis
from actstore.causal.figures import patching_figures, patching_listings
from actstore.causal.inputs import ModelInput, PairedInput, digest_of_inputs, make_inputs
from actstore.causal.prompts import CORRUPTED, Prompts
from actstore.causal.session import Session, model_with_head, open_session
from actstore.causal.settings import PatchSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.load import Data
from actstore.corpus.tables import digest_of
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.models.structure.layers import wanted_points
from actstore.options import parse_names
from actstore.points import Point
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results
from actstore.store.io.files import Location

_TEXTS_NAMED = 5  # in an error


def patch(model: Any, data: Data, *, out: Location | None = None, tokenizer: Any = None, **settings: Any) -> Results:
    """Patch a clean text's activations into its corrupted version, one position or head at a time.

    `results.table("patching")` has the effects.

    Args:
        model: A model, given as for `extract_activations`. It must have its output head.
        data: A table with `text`, `corrupted`, `answer` and, usually, `distractor`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `component`, `layers`, `method` and `limit` as in `actstore patch`, and how to read files, load the
            model and where to run, as in `ExtractSettings`.
    """
    options = PatchSettings(**settings)
    with without_repeated_notices():
        prompts = Prompts.read(data, options, [CORRUPTED, "answer"])
        source = model_with_head(model, options, tokenizer)
        source.with_gradients = options.method == "attribution"
        layers_by_component = {name: source.layers_of(name) for name in parse_names(options.component)}
        points = wanted_points(layers_by_component, options.layers)
        clean = make_inputs(prompts, source)
        corrupted = make_inputs(prompts.corrupted(), source)
        inputs = _pair_inputs(clean, corrupted, patches_positions=set(layers_by_component) != {"attn"})
        with open_session(
            source, prompts, inputs, points, wanted=(list(layers_by_component), options.layers)
        ) as session:
            return run_analysis(lambda: Patching(session, inputs, session.trial.points, options), out)


class Patching(Analysis[Point]):
    """The analysis behind `patch`. A planned result is all the patches at one point."""

    name = "patch"
    title = "Patching"
    table = "patching"
    settings_type = PatchSettings
    has_cluster = True
    revision = 2
    settings: PatchSettings

    def __init__(
        self, session: Session, inputs: list[PairedInput], points: list[Point], settings: PatchSettings
    ) -> None:
        self.settings = settings
        self._session = session
        self._inputs = inputs
        self._points = points
        self._bootstrap = Bootstrap(session.prompts.groups, 0)
        self._longest = max(inputs, key=lambda model_input: model_input.n_text_tokens)

    def planned_results(self) -> list[PlannedResult[Point]]:
        """Plan a result for each point. One for `attn` has a place for each head."""
        clean_ids = np.concatenate([model_input.clean_ids for model_input in self._inputs])
        data_digest = digest_of([digest_of_inputs(self._inputs)], clean_ids)
        planned = []
        for point in self._points:
            component, layer = point
            settings = {"method": self.settings.method}
            place = self._session.place(component, layer)
            places = [place]
            if component == "attn":
                settings["heads"] = "each"
                places = [{**place, "head": str(head)} for head in range(self._count_patches(point))]
            cache_key = self._session.cache_key(self.name, settings, {"data": data_digest})
            planned.append(PlannedResult(places, cache_key, point, library=None))
        return planned

    def jobs(self, missing: Sequence[PlannedResult[Point]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield one job for all the missing points, since they share the clean and the corrupted pass."""
        from actstore.causal.measures import measure_patches

        patches_per_point = {result.subject: self._count_patches(result.subject) for result in missing}
        measure_batch = partial(measure_patches, patches_per_point, self.settings.method)
        job = Job(partial(self._session.measure_by_text, measure_batch, self._inputs), uses_every_core=True)
        yield job, partial(self._record, missing)

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        return patching_figures(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return patching_listings(rows)

    def _count_patches(self, point: Point) -> int:
        """Return the number of heads for `attn`, and otherwise the number of positions in the longest text."""
        component, _ = point
        if component == "attn":
            return self._session.trial.heads or 1
        return self._longest.n_text_tokens

    def _record(self, missing: Sequence[PlannedResult[Point]], logit_diffs: np.ndarray) -> Output:
        """Make a row of the table for each patch.

        `logit_diffs` is `(2 + patches, texts)`: the clean values, the corrupted ones, and each patch's change.
        """
        clean, corrupted, *changes = logit_diffs
        gap = clean - corrupted
        self._check_gap(gap, clean)
        shared_columns = {
            "clean": clean.mean(),
            "corrupted": corrupted.mean(),
            "method": self.settings.method,
            "n_texts": len(gap),
        }
        rows = []
        for result in missing:
            component, _ = result.subject
            for index in range(self._count_patches(result.subject)):
                if component == "attn":
                    key = {**result.keys[index], "position": None, "token": ""}
                else:
                    key = {**result.keys[0], "position": index, "token": self._token_label(index)}
                change = changes.pop(0)
                low, high = self._bootstrap.ratio_interval(change, gap)
                effect = {"effect": change.sum() / gap.sum(), "effect_low": low, "effect_high": high}
                rows.append({**key, **effect, **shared_columns})
        return Output({self.table: [pd.DataFrame(rows)]})

    def _check_gap(self, gap: np.ndarray, clean: np.ndarray) -> None:
        """Refuse a mean gap of zero, because effects are shares of it. Warn if the gap's interval includes zero."""
        if abs(gap.mean()) < 1e-6 * (1 + abs(clean.mean())):
            raise ActstoreError("The clean and corrupted texts give the same logit_diff, so no effect is defined.")
        low, high = self._bootstrap.mean_interval(gap)
        if low <= 0 <= high:
            notify(
                "Warning: logit_diff hardly differs between clean and corrupted texts, so the effects are mostly noise."
            )

    def _token_label(self, position: int) -> str:
        """Return the token at this position of the longest pair, as `clean / corrupted` if the two differ."""
        longest = self._longest
        distinct_ids = dict.fromkeys(longest.text_ids(ids)[position] for ids in (longest.clean_ids, longest.window.ids))
        return " / ".join(self._session.source.tokenizer.decode([token_id]).strip() for token_id in distinct_ids)


def _pair_inputs(
    clean: Sequence[ModelInput], corrupted: Sequence[ModelInput], patches_positions: bool
) -> list[PairedInput]:
    """Join each corrupted input with its clean one's ids. Refuse pairs whose tokens do not line up.

    If positions are to be patched, also warn of pairs whose length is not the usual one.
    """
    clean_lengths = _lengths_by_text(clean)
    corrupted_lengths = _lengths_by_text(corrupted)
    misaligned = {text for text in clean_lengths if clean_lengths[text] != corrupted_lengths[text]}
    unmatched_answers = _count_answer_targets(clean) - _count_answer_targets(corrupted)
    misaligned |= {text for text, _ in unmatched_answers}
    if misaligned:
        first_few = sorted(misaligned)[:_TEXTS_NAMED]
        named = "; ".join(f"text {text} has {clean_lengths[text]} and {corrupted_lengths[text]}" for text in first_few)
        raise ActstoreError(
            f"The tokens of {len(misaligned):,} pairs do not line up, counting texts from 0: {named}. "
            "A clean text and its corrupted one need as many tokens, with the answer in the same place."
        )

    usual_length, _ = Counter(clean_lengths.values()).most_common(1)[0]
    unusual = sorted(text for text, length in clean_lengths.items() if length != usual_length)
    if patches_positions and unusual:
        notify(
            f"Warning: {len(unusual):,} pairs, such as text {unusual[0]}, do not have the usual {usual_length} tokens. "
            "Positions count from the start, so one position is not the same word in all of them."
        )
    return [
        PairedInput(**vars(corrupted_input), clean_ids=clean_input.window.ids)
        for clean_input, corrupted_input in zip(clean, corrupted, strict=True)
    ]


def _lengths_by_text(inputs: Sequence[ModelInput]) -> dict[int, int]:
    """Return each text's number of tokens. The inputs are read backward, so that a text's first input decides."""
    return {model_input.text: model_input.n_text_tokens for model_input in reversed(inputs)}


def _count_answer_targets(inputs: Sequence[ModelInput]) -> Counter[tuple[int, bytes]]:
    """Count the inputs by their text and their answers' positions and tokens."""
    return Counter((model_input.text, model_input.answer_targets.tobytes()) for model_input in inputs)
