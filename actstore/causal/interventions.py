"""Edits a running model, and measures its output against the plain model's and against random edits."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import run_analysis
from actstore.causal.figures import intervention_figures, intervention_listings
from actstore.causal.prompts import Line, Prompts, digest_of_lines, lines_of
from actstore.causal.session import Asked, Session, open_session
from actstore.causal.settings import CausalSettings, InterventionSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.load import Data
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.models.editing import BoundEdit, require_edits_fit
from actstore.models.edits import Edit, FittedOn, filters_of, require_edits
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.options import format_numbers
from actstore.probes.data.splits import random_for
from actstore.results.bootstrap import Bootstrap
from actstore.results.ledger import digest
from actstore.results.measures import SIGNIFICANCE
from actstore.results.view import Results
from actstore.store.io.files import Location

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource

MEASURES = ("logit_diff", "kl", "loss")
BROKEN_LOSS = 1.0
_MOST_NAMED = 3
_EDITS_PER_JOB = 60  # each job runs the plain model too, and is recorded on its own


def intervene(
    model: Any,
    data: Data,
    edits: Sequence[Edit],
    *,
    out: Location | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Results:
    """Run a model under each edit in turn. `results.table("interventions")` has what each does to its output.

    Args:
        model: As for `extract_activations`, with its output head.
        data: Texts, or a table with `text` and, for `logit_diff`, `answer` and `distractor`.
        edits: Any of `Add`, `Remove`, `Erase` and `Ablate`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `controls` and `limit`; and how to read files, load the model and where to run, as in
            `ExtractSettings`.
    """
    options, edits = InterventionSettings(**settings), _named_apart(require_edits(edits))
    if not edits:
        raise ActstoreError("Give at least one edit.")
    with without_repeated_notices():
        prompts, source = Prompts.read(data, options), model_with_head(model, options, tokenizer)
        require_edits_fit(edits, source.architecture, source.backend)
        for edit in edits:
            if edit.source and not edit.source.is_from_array:
                _hold_to_probed_model(source, edit, edit.source)
        lines = lines_of(prompts, source, filters_of(edits))
        with open_session(source, prompts, lines, [point for edit in edits for point in edit.points]) as session:
            return run_analysis(lambda: Interventions(session, lines, edits, options), out)


def model_with_head(model: Any, settings: CausalSettings, tokenizer: Any) -> ModelSource:
    from actstore.models.sources import one_model

    source = one_model(model, settings, tokenizer)
    source.require_head()
    return source


def _hold_to_probed_model(source: ModelSource, edit: Edit, about: FittedOn) -> None:
    """As far as that is known without weights. It takes that model's label, so that rows stand beside the probe's."""
    about.require_compute_dtype(source.compute_dtype)
    if not about.has_tokenizer(source.token_sketch):
        raise ActstoreError(f"Cannot {edit}: it was fitted on a model with another tokenizer than {source.label}.")
    for name in HOW_TEXT_IS_READ:
        if (fitted := about.extraction[name]) != getattr(source.settings, name):
            notify(f"Warning: an edit was fitted with {name}={fitted!r}, and the texts are not read that way now.")
    if not source.settings.name:
        source.label, source.step = about.model, about.step


class Interventions(Analysis[list[BoundEdit]]):
    """A result is all the edits at one layer, or none for the plain model."""

    name, title, table = "intervene", "Interventions", "interventions"
    settings_type, has_cluster = InterventionSettings, True
    settings: InterventionSettings

    def __init__(
        self, session: Session, lines: list[Line], edits: Sequence[Edit], settings: InterventionSettings
    ) -> None:
        from actstore.models.checking.trial import bound_edits

        self.settings, self._session, self._lines = settings, session, lines
        self._edits = bound_edits(session.source, session.trial, edits)
        self._bootstrap, self._counts = Bootstrap(session.prompts.groups, 0), np.zeros((3, len(session.prompts.cells)))
        for line in lines:
            self._counts[:, line.text] += np.array([0, len(line.own), np.count_nonzero(line.own[:, 1] >= 0)])
        self._counts[0] = 1 if session.prompts.has_answers else np.nan

    def wanted(self) -> list[PlannedResult[list[BoundEdit]]]:
        by_place: dict[tuple[str, int | None, str], list[BoundEdit]] = defaultdict(list, {("", None, ""): []})
        for bound in self._edits:
            task = bound.edit.source.task if bound.edit.source else ""
            by_place[bound.edit.component, bound.edit.layers[0], task].append(bound)
        all_edits = [bound.edit for bound in self._edits]
        settings = {"controls": self.settings.controls, **_in_short(all_edits)}
        sweep = {"sweep": digest(sorted(set(map(_apart_from_layer, all_edits))))}
        data, wanted = {"data": digest_of_lines(self._lines)}, []
        for place, edits in by_place.items():
            inputs = {f"edits {place}": digest([[bound.edit.name, bound.edit.to_record()] for bound in edits])}
            grounds = self._session.grounds(self.name, settings, Asked(data | inputs, sweep, _in_words(all_edits)))
            wanted.append(PlannedResult([self._session.place(*place)], grounds, edits, library=None))
        return wanted

    def jobs(self, missing: Sequence[PlannedResult[list[BoundEdit]]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        together: list[list[PlannedResult[list[BoundEdit]]]] = [[]]
        for wanted in missing:
            if sum(len(other.subject) for other in together[-1]) * (1 + self.settings.controls) >= _EDITS_PER_JOB:
                together.append([])
            together[-1].append(wanted)
        return ((Job(partial(self._measure, some), uses_every_core=True), self._record) for some in together)

    def remark_on(self, results: Results) -> None:
        table = results.table(self.table)
        if len(broken := table[table["broken"].astype(bool) & (table["control"] == "")]):
            worst = broken.loc[broken["loss"].fillna(np.inf).idxmax()]
            notify(
                f"Warning: {len(broken)} edits raise the loss by over {BROKEN_LOSS:g}, most of all {worst['edit']} at "
                f"layer {worst['layer']}. They have broken the model, so their effect says little of the concept."
            )
        if 0 < self.settings.controls < 1 / SIGNIFICANCE:
            notify(f"With {self.settings.controls} controls, p cannot fall below {SIGNIFICANCE}. That takes 20.")

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        return intervention_figures(results.table(cls.table, run=run), results.scores)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return intervention_listings(rows)

    def _measure(self, some: Sequence[PlannedResult[list[BoundEdit]]]) -> list[dict[str, Any]]:
        from actstore.causal.measures import measure_edits

        families = [[bound, *self._controls(bound)] for wanted in some for bound in wanted.subject]
        edits = [edit for family in families for edit in family]
        sums = self._session.by_text(partial(measure_edits, edits), self._lines)
        plain, *by_family = np.split(sums, np.cumsum([1, *map(len, families)])[:-1])
        rows = []
        for wanted in some:
            if not wanted.subject:
                about = {"edit": "none", "layers": "", "where": "", "strength": 0.0}
                about |= {"edit_id": "", "source": "", "source_run": ""}
                rows += self._rows({**wanted.keys[0], **about}, plain, plain[0])
            for edit in (bound.edit for bound in wanted.subject):
                about = {
                    "edit": edit.name,
                    "layers": format_numbers(edit.layers),
                    "where": edit.where or "",
                    "strength": edit.strength,
                    "edit_id": _edit_id(edit),
                    "source": edit.source.in_words if edit.source else "",
                    "source_run": edit.source.run if edit.source else "",
                }
                rows += self._rows({**wanted.keys[0], **about}, by_family.pop(0), plain[0])
        return rows

    def _controls(self, bound: BoundEdit) -> list[BoundEdit]:
        """The same directions for every strength, so that their band is a smooth one."""
        random, width = random_for(bound.edit.layers[0], "controls"), bound.edit.width or 0
        controls = (bound.edit.control(random, width) for _ in range(self.settings.controls))
        return [replace(bound, edit=control) for control in controls if control]

    def _rows(self, key: dict[str, Any], sums: np.ndarray, plain: np.ndarray) -> list[dict[str, Any]]:
        """`sums` are by text, for an edit and then each of its controls."""
        with np.errstate(invalid="ignore"):
            means, before = (values.sum(axis=-1) / self._counts.sum(axis=1) for values in (sums, plain))
        by = 0 if self._session.prompts.has_answers else 1
        effects = np.abs(means[:, by] - before[by])
        p = np.mean(~(effects < effects[0])) if len(sums) > 1 else np.nan

        def row(control: str, values: np.ndarray, intervals: Any) -> dict[str, Any]:
            numbers = {
                name + suffix: number
                for name, value, interval in zip(MEASURES, values, intervals, strict=True)
                for suffix, number in zip(("", "_low", "_high"), (value, *interval), strict=True)
            }
            verdicts = {
                "p": np.nan if control else p,
                "p_by": MEASURES[by],
                "beats_controls": not control and p < SIGNIFICANCE,
            }
            is_broken = not values[2] - before[2] <= BROKEN_LOSS and bool(self._counts[2].any())
            return {**key, "control": control, **numbers, **verdicts, "broken": is_broken, "n_texts": sums.shape[-1]}

        rows = [row("", means[0], map(self._bootstrap.ratio_interval, sums[0], self._counts))]
        if len(sums) > 1:
            rows.append(row("random", means[1:].mean(axis=0), np.quantile(means[1:], [0.025, 0.975], axis=0).T))
        return rows

    def _record(self, rows: list[dict[str, Any]]) -> Output:
        return Output({self.table: [pd.DataFrame(rows)]})


def _named_apart(edits: Sequence[Edit]) -> list[Edit]:
    """So that no two rows of the table have the same edit, layer and strength."""
    seen, named = Counter[tuple[Any, ...]](), []
    for edit in map(copy.copy, edits):
        seen[key := (edit.name, edit.component, edit.layers[0], edit.strength)] += 1
        edit.name = f"{edit.name} {seen[key]}" if seen[key] > 1 or edit.name == "none" else edit.name
        named.append(edit)
    return named


def _edit_id(edit: Edit) -> str:
    """Identify exactly what an edit does. The letter keeps a spreadsheet from reading it as a number."""
    return "e" + digest(edit.to_record())[:10]


def _apart_from_layer(edit: Edit) -> str:
    """Digest what an edit shares with the same one at another layer, whose results may join it in a curve."""
    record = edit.to_record()
    record["layers"] = [layer - edit.layers[0] for layer in edit.layers]
    if edit.source and edit.source.run:  # one run's probes have other weights at each layer
        record["arrays"] = [edit.source.run, edit.source.model, edit.source.in_words]
    return digest([edit.name, record])


def _in_words(edits: Sequence[Edit]) -> str:
    """Name the first few edits by what their vectors came from."""
    names = []
    for edit in edits:
        if edit.source:
            names.append(f"{edit.name} along the {edit.source.in_words} {edit.source.run}".strip())
        elif edit.arrays:
            names.append(f"{edit.name} with given values ({_edit_id(edit)})")
        else:
            names.append(f"{edit.name} {edit.component} to zero")
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MOST_NAMED} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(distinct[:_MOST_NAMED]) + more


def _in_short(edits: Sequence[Edit]) -> dict[str, str]:
    """What tells one sweep from another in the same folder."""
    fitted = {f"{edit.source.probe or 'eraser'} of {edit.source.task}" for edit in edits if edit.source}
    parts = {
        "edits": {edit.name for edit in edits},
        "from": fitted,
        "strengths": {f"{edit.strength:g}" for edit in edits if edit.kind == "add"},
        "where": {edit.where for edit in edits if edit.where},
    }
    return {name: ", ".join(sorted(values)) for name, values in parts.items() if values}
