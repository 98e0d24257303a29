"""Edits a running model, and compares its output with the unedited model's and with that under random edits.

Each edit's controls are the same edit along random directions. The results go to `interventions.csv`.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import run_analysis
from actstore.causal.figures import intervention_figures, intervention_listings
from actstore.causal.inputs import ModelInput, digest_of_inputs, make_inputs
from actstore.causal.prompts import Prompts
from actstore.causal.session import Session, model_with_head, open_session
from actstore.causal.settings import InterventionSettings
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

METRICS = ("logit_diff", "kl", "loss")  # in the order that `measure_edits` gives them
_LOGIT_DIFF, _KL, _LOSS = range(len(METRICS))
BROKEN_LOSS = 1.0  # an edit that raises the mean loss by more than this has broken the model
_EDITS_NAMED = 3  # in a run's description
_EDITS_PER_JOB = 60  # counting controls. Each job runs the unedited model too, and is recorded on its own
_UNEDITED_COLUMNS = {
    "edit": "none",
    "layers": "",
    "where": "",
    "strength": 0.0,
    "edit_id": "",
    "source": "",
    "source_run": "",
}

_PlannedEdits = PlannedResult[list[BoundEdit]]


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
        model: A model, given as for `extract_activations`. It must have its output head.
        data: Texts, or a table with `text` and, for `logit_diff`, `answer` and `distractor`.
        edits: Any of `Add`, `Remove`, `Erase` and `Ablate`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `controls` and `limit`; and how to read files, load the model and where to run, as in
            `ExtractSettings`.
    """
    options = InterventionSettings(**settings)
    edits = _with_distinct_names(require_edits(edits))
    if not edits:
        raise ActstoreError("Give at least one edit.")
    with without_repeated_notices():
        prompts = Prompts.read(data, options)
        source = model_with_head(model, options, tokenizer)
        require_edits_fit(edits, source.architecture, source.backend)
        for edit in edits:
            if edit.source and not edit.source.is_from_array:
                _match_probed_model(source, edit, edit.source)
        inputs = make_inputs(prompts, source, filters_of(edits))
        points = [point for edit in edits for point in edit.points]
        with open_session(source, prompts, inputs, points) as session:
            return run_analysis(lambda: Interventions(session, inputs, edits, options), out)


def _match_probed_model(source: ModelSource, edit: Edit, fitted_on: FittedOn) -> None:
    """Check the model against the one that an edit's probe or eraser was fitted on, as far as that needs no weights.

    Unless the user named the model, also give it that one's label, so that its rows stand beside the probe's.
    """
    fitted_on.require_compute_dtype(source.compute_dtype)
    if not fitted_on.has_tokenizer(source.token_sketch):
        raise ActstoreError(f"Cannot {edit}: it was fitted on a model with another tokenizer than {source.label}.")
    for name in HOW_TEXT_IS_READ:
        fitted = fitted_on.extraction.get(name)
        if fitted != getattr(source.settings, name):
            notify(f"Warning: an edit was fitted with {name}={fitted!r}, and the texts are not read that way now.")
    if not source.settings.name:
        source.label = fitted_on.model
        source.step = fitted_on.step


class Interventions(Analysis[list[BoundEdit]]):
    """The analysis behind `intervene`.

    A planned result's subject is all the edits that have one component, first layer and task. The unedited model is
    one more result, whose subject is empty.
    """

    name = "intervene"
    title = "Interventions"
    table = "interventions"
    settings_type = InterventionSettings
    has_cluster = True
    settings: InterventionSettings

    def __init__(
        self, session: Session, inputs: list[ModelInput], edits: Sequence[Edit], settings: InterventionSettings
    ) -> None:
        from actstore.models.checking.trial import bound_edits

        self.settings = settings
        self._session = session
        self._inputs = inputs
        self._edits = bound_edits(session.source, session.trial, edits)
        self._bootstrap = Bootstrap(session.prompts.groups, 0)
        self._counts = _count_terms(session.prompts, inputs)
        # The metric by which an edit is compared with its controls.
        self._tested_metric = _LOGIT_DIFF if session.prompts.has_answers else _KL

    def planned_results(self) -> list[_PlannedEdits]:
        """Plan a result for the unedited model, and one for each component, first layer and task of the edits."""
        edits_by_location: dict[tuple[str, int | None, str], list[BoundEdit]] = {("", None, ""): []}
        for bound in self._edits:
            task = bound.edit.source.task if bound.edit.source else ""
            edits_by_location.setdefault((bound.edit.component, bound.edit.layers[0], task), []).append(bound)

        all_edits = [bound.edit for bound in self._edits]
        settings = {"controls": self.settings.controls, **_edits_as_settings(all_edits)}
        # A later call joins this run only if it makes the same edits, though it may make them at other layers.
        shared_with_run = {"sweep": digest(sorted({_digest_without_layer(edit) for edit in all_edits}))}
        description = _describe_edits(all_edits)
        data_digest = digest_of_inputs(self._inputs)

        planned = []
        for location, edits in edits_by_location.items():
            edits_digest = digest([[bound.edit.name, bound.edit.for_the_record()] for bound in edits])
            inputs = {"data": data_digest, f"edits {location}": edits_digest}
            cache_key = self._session.cache_key(self.name, settings, inputs, shared_with_run, description)
            planned.append(PlannedResult([self._session.place(*location)], cache_key, edits, library=None))
        return planned

    def jobs(self, missing: Sequence[_PlannedEdits], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Share out the results among jobs, and begin a new job whenever one has reached `_EDITS_PER_JOB` edits."""
        groups: list[list[_PlannedEdits]] = [[]]
        n_edits = 0
        for result in missing:
            if n_edits >= _EDITS_PER_JOB:
                groups.append([])
                n_edits = 0
            groups[-1].append(result)
            n_edits += len(result.subject) * (1 + self.settings.controls)
        for group in groups:
            yield Job(partial(self._measure, group), uses_every_core=True), self._record

    def remark_on(self, results: Results) -> None:
        """Warn of edits that broke the model, and of having too few controls for any edit to be significant."""
        table = results.table(self.table)
        broken = table[table["broken"].astype(bool) & (table["control"] == "")]
        if len(broken):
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

    def _measure(self, planned: Sequence[_PlannedEdits]) -> list[dict[str, Any]]:
        """Run the model under these results' edits and their controls, and return their rows of the table."""
        from actstore.causal.measures import measure_edits

        all_edits: list[BoundEdit] = []
        group_sizes = [1]  # the unedited model, and then each edit together with its controls
        for result in planned:
            for bound in result.subject:
                group = [bound, *self._controls(bound)]
                all_edits += group
                group_sizes.append(len(group))
        sums = self._session.measure_by_text(partial(measure_edits, all_edits), self._inputs)
        unedited, *sums_by_edit = np.split(sums, np.cumsum(group_sizes)[:-1])

        rows = []
        for result in planned:
            key = result.keys[0]
            if not result.subject:
                rows += self._table_rows(key | _UNEDITED_COLUMNS, unedited, unedited[0])
            for bound in result.subject:
                rows += self._table_rows(key | _edit_columns(bound.edit), sums_by_edit.pop(0), unedited[0])
        return rows

    def _controls(self, bound: BoundEdit) -> list[BoundEdit]:
        """Return copies of an edit along random directions, or none if the edit has no direction.

        The seed depends only on the layer. Every strength so gets the same directions, which makes their band smooth.
        """
        random = random_for(bound.edit.layers[0], "controls")
        width = bound.edit.width or 0
        controls = [bound.edit.control(random, width) for _ in range(self.settings.controls)]
        return [replace(bound, edit=control) for control in controls if control]

    def _table_rows(self, key: dict[str, Any], sums: np.ndarray, unedited_sums: np.ndarray) -> list[dict[str, Any]]:
        """Return an edit's row of the table and, if it has controls, a row that sums them up.

        `sums` is `(1 + controls, metrics, texts)`, and `unedited_sums` is `(metrics, texts)`. `p` is the share of the
        controls that move the tested metric at least as far as the edit does. The edit's intervals are bootstrapped
        over texts, and the controls' are the middle 95% of their means.
        """
        total_counts = self._counts.sum(axis=1)
        with np.errstate(invalid="ignore"):
            means = sums.sum(axis=-1) / total_counts
            unedited_means = unedited_sums.sum(axis=-1) / total_counts
        has_controls = len(sums) > 1
        effects = np.abs(means[:, self._tested_metric] - unedited_means[self._tested_metric])
        # The edit counts as one of its own controls, so p is never 0. So does any control whose effect is NaN.
        p = np.mean(~(effects < effects[0])) if has_controls else np.nan

        def make_row(control: str, values: np.ndarray, intervals: Iterable[Any], p: Any) -> dict[str, Any]:
            row = {**key, "control": control}
            for name, value, (low, high) in zip(METRICS, values, intervals, strict=True):
                row |= {name: value, f"{name}_low": low, f"{name}_high": high}
            row |= {"p": p, "p_by": METRICS[self._tested_metric], "beats_controls": p < SIGNIFICANCE}
            has_loss = bool(self._counts[_LOSS].any())
            loss_is_normal = values[_LOSS] - unedited_means[_LOSS] <= BROKEN_LOSS  # false too if the loss is NaN
            row["broken"] = has_loss and not loss_is_normal
            row["n_texts"] = sums.shape[-1]
            return row

        edit_intervals = map(self._bootstrap.ratio_interval, sums[0], self._counts)
        rows = [make_row("", means[0], edit_intervals, p)]
        if has_controls:
            control_intervals = np.quantile(means[1:], [0.025, 0.975], axis=0).T
            rows.append(make_row("random", means[1:].mean(axis=0), control_intervals, np.nan))
        return rows

    def _record(self, rows: list[dict[str, Any]]) -> Output:
        return Output({self.table: [pd.DataFrame(rows)]})


def _count_terms(prompts: Prompts, inputs: Sequence[ModelInput]) -> np.ndarray:
    """Return, as `(metrics, texts)`, how many terms each text adds to each metric's sum. The means divide by these.

    That is one for `logit_diff`, or NaN if there are no answers, and one for each counted token for `kl` and `loss`.
    """
    counts = np.zeros((len(METRICS), len(prompts.cells)))
    counts[_LOGIT_DIFF] = 1 if prompts.has_answers else np.nan
    for model_input in inputs:
        target_ids = model_input.text_targets[:, 1]
        counts[_KL, model_input.text] += len(target_ids)
        counts[_LOSS, model_input.text] += np.count_nonzero(target_ids >= 0)
    return counts


def _with_distinct_names(edits: Sequence[Edit]) -> list[Edit]:
    """Return copies of the edits, with a number after any name whose row could otherwise be taken for another's.

    Those are the repeats of a name at one component, layer and strength, and "none", which is the unedited model's.
    """
    counts = Counter[tuple[Any, ...]]()
    renamed = []
    for edit in map(copy.copy, edits):
        key = (edit.name, edit.component, edit.layers[0], edit.strength)
        counts[key] += 1
        if counts[key] > 1 or edit.name == "none":
            edit.name = f"{edit.name} {counts[key]}"
        renamed.append(edit)
    return renamed


def _edit_columns(edit: Edit) -> dict[str, Any]:
    """Return the columns that describe an edit in the table. Its `source` is the probe or eraser that it came from."""
    return {
        "edit": edit.name,
        "layers": format_numbers(edit.layers),
        "where": edit.where or "",
        "strength": edit.strength,
        "edit_id": _edit_id(edit),
        "source": edit.source.in_words if edit.source else "",
        "source_run": edit.source.run if edit.source else "",
    }


def _edit_id(edit: Edit) -> str:
    """Hash exactly what an edit does. The letter in front keeps a spreadsheet from reading it as a number."""
    return "e" + digest(edit.for_the_record())[:10]


def _digest_without_layer(edit: Edit) -> str:
    """Hash what an edit shares with the same edit at another layer, whose results may join it in one curve."""
    record = edit.for_the_record()
    record["layers"] = [layer - edit.layers[0] for layer in edit.layers]
    if edit.source and edit.source.run:  # one run's probes have other weights at each layer
        record["arrays"] = [edit.source.run, edit.source.model, edit.source.in_words]
    return digest([edit.name, record])


def _describe_edits(edits: Sequence[Edit]) -> str:
    """Name the first few edits, each with where its vectors came from, for the run's description."""
    names = []
    for edit in edits:
        if edit.source:
            names.append(f"{edit.name} along the {edit.source.in_words} {edit.source.run}".strip())
        elif edit.arrays:
            names.append(f"{edit.name} with given values ({_edit_id(edit)})")
        else:
            names.append(f"{edit.name} {edit.component} to zero")
    distinct = list(dict.fromkeys(names))
    description = ", ".join(distinct[:_EDITS_NAMED])
    if len(distinct) > _EDITS_NAMED:
        description += f" and {len(distinct) - _EDITS_NAMED} more"
    return description


def _edits_as_settings(edits: Sequence[Edit]) -> dict[str, str]:
    """List the edits' names, sources, strengths and filters, as settings that tell their run from others."""
    values_by_setting = {
        "edits": {edit.name for edit in edits},
        "from": {f"{edit.source.probe or 'eraser'} of {edit.source.task}" for edit in edits if edit.source},
        "strengths": {f"{edit.strength:g}" for edit in edits if edit.kind == "add"},
        "where": {edit.where for edit in edits if edit.where},
    }
    return {name: ", ".join(sorted(values)) for name, values in values_by_setting.items() if values}
