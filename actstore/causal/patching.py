"""Activation patching: how much of the clean answer comes back when one site gets its clean values."""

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
from actstore.causal.interventions import model_with_head
from actstore.causal.prompts import CORRUPTED, Line, PairedLine, Prompts, digest_of_lines, lines_of
from actstore.causal.session import Asked, Session, open_session
from actstore.causal.settings import PatchSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.load import Data
from actstore.corpus.tables import digest_of
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.models.structure.layers import standard_layers, wanted_points
from actstore.options import parse_names
from actstore.points import Point
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results
from actstore.store.io.files import Location

_MOST_NAMED = 5


def patch(model: Any, data: Data, *, out: Location | None = None, tokenizer: Any = None, **settings: Any) -> Results:
    """Run each corrupted text with one site's values from its clean one. `results.table("patching")` has the effects.

    Args:
        model: As for `extract_activations`, with its output head.
        data: A table with `text`, `corrupted`, `answer` and, usually, `distractor`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `component`, `layers`, `method` and `limit` as in `actstore patch`, and how to read files, load the
            model and where to run, as in `ExtractSettings`.
    """
    options = PatchSettings(**settings)
    with without_repeated_notices():
        prompts, source = Prompts.read(data, options, [CORRUPTED, "answer"]), model_with_head(model, options, tokenizer)
        source.with_gradients = options.method == "attribution"
        axes = {name: standard_layers(name, source.architecture.n_layers) for name in parse_names(options.component)}
        points = wanted_points(axes, options.layers)
        lines = _paired(
            lines_of(prompts, source), lines_of(prompts.corrupted(), source), by_position=set(axes) != {"attn"}
        )
        with open_session(source, prompts, lines, points) as session:
            return run_analysis(lambda: Patching(session, lines, points, options), out)


class Patching(Analysis[Point]):
    name, title, table = "patch", "Patching", "patching"
    settings_type, has_cluster = PatchSettings, True
    settings: PatchSettings

    def __init__(self, session: Session, lines: list[PairedLine], points: list[Point], settings: PatchSettings) -> None:
        self.settings, self._session, self._lines, self._points = settings, session, lines, points
        self._bootstrap = Bootstrap(session.prompts.groups, 0)
        self._longest = max(lines, key=lambda line: line.n_own)

    def wanted(self) -> list[PlannedResult[Point]]:
        data = digest_of([digest_of_lines(self._lines)], np.concatenate([line.clean_ids for line in self._lines]))
        wanted = []
        for point in self._points:
            by_head = {"heads": "each"} if point[0] == "attn" else {}
            grounds = self._session.grounds(
                self.name, {"method": self.settings.method, **by_head}, Asked({"data": data})
            )
            place = self._session.place(*point)
            places = [{**place, "head": str(head)} for head in range(self._count(point))] if by_head else [place]
            wanted.append(PlannedResult(places, grounds, point, library=None))
        return wanted

    def jobs(self, missing: Sequence[PlannedResult[Point]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        from actstore.causal.measures import measure_patches

        sites = {wanted.subject: self._count(wanted.subject) for wanted in missing}
        measure = partial(self._session.by_text, partial(measure_patches, sites, self.settings.method), self._lines)
        yield Job(measure, uses_every_core=True), partial(self._record, missing)

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        return patching_figures(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return patching_listings(rows)

    def _count(self, point: Point) -> int:
        return (self._session.trial.heads or 1) if point[0] == "attn" else self._longest.n_own

    def _record(self, missing: Sequence[PlannedResult[Point]], numbers: np.ndarray) -> Output:
        clean, corrupted, *changes = numbers
        gap, rows = clean - corrupted, []
        low, high = self._bootstrap.mean_interval(gap)
        if abs(gap.mean()) < 1e-6 * (1 + abs(clean.mean())):
            raise ActstoreError("The clean and corrupted texts give the same logit_diff, so no effect is defined.")
        if low <= 0 <= high:
            notify(
                "Warning: logit_diff hardly differs between clean and corrupted texts, so the effects are mostly noise."
            )
        shared = {"clean": clean.mean(), "corrupted": corrupted.mean(), "method": self.settings.method}
        for wanted in missing:
            is_head = wanted.subject[0] == "attn"
            for site in range(self._count(wanted.subject)):
                change, key = changes.pop(0), wanted.keys[site if is_head else 0]
                about = {"position": None, "token": ""} if is_head else {"position": site, "token": self._token(site)}
                low, high = self._bootstrap.ratio_interval(change, gap)
                effect = {"effect": change.sum() / gap.sum(), "effect_low": low, "effect_high": high}
                rows.append({**key, **about, **effect, **shared, "n_texts": len(gap)})
        return Output({self.table: [pd.DataFrame(rows)]})

    def _token(self, position: int) -> str:
        """Of the first of the longest pairs."""
        ids = dict.fromkeys((self._longest.clean_ids[position], self._longest.window.ids[position]))
        return " / ".join(self._session.source.tokenizer.decode([id]).strip() for id in ids)


def _paired(clean: Sequence[Line], corrupted: Sequence[Line], by_position: bool) -> list[PairedLine]:
    lengths = [{line.text: line.n_own for line in reversed(lines)} for lines in (clean, corrupted)]
    shapes = [Counter((line.text, line.answers.tobytes()) for line in lines) for lines in (clean, corrupted)]
    uneven = {text for text in lengths[0] if lengths[0][text] != lengths[1][text]} | {
        text for text, _ in shapes[0] - shapes[1]
    }
    if uneven:
        named = "; ".join(f"text {n} has {lengths[0][n]} and {lengths[1][n]}" for n in sorted(uneven)[:_MOST_NAMED])
        raise ActstoreError(
            f"The tokens of {len(uneven):,} pairs do not line up, counting texts from 0: {named}. "
            "A clean text and its corrupted one need as many tokens, with the answer in the same place."
        )
    usual = Counter(lengths[0].values()).most_common(1)[0][0]
    if by_position and (others := sorted(text for text, length in lengths[0].items() if length != usual)):
        notify(
            f"Warning: {len(others):,} pairs, such as text {others[0]}, do not have the usual {usual} tokens. "
            "Positions count from the start, so one position is not the same word in all of them."
        )
    return [PairedLine(**vars(other), clean_ids=line.window.ids) for line, other in zip(clean, corrupted, strict=True)]
