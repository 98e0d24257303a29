"""Edits a running model, and compares its output with the unedited model's and with that under random edits.

Each edit's controls are the same edit along random directions, or on other heads or neurons.
The results go to `interventions.csv`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output
from actstore.causal.edit_sweeps import UNEDITED_COLUMNS, PlannedEdits, controls_of, edit_columns, plan_edits
from actstore.causal.figures import interval_caveats, intervention_figures, intervention_listings, intervention_verdicts
from actstore.causal.inputs import ModelInput, digest_of_inputs
from actstore.causal.prompts import Prompts
from actstore.causal.session import Session
from actstore.causal.settings import InterventionSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.models.editing import BoundEdit
from actstore.models.edits import Edit
from actstore.results.bootstrap import Bootstrap
from actstore.results.measures import SIGNIFICANCE
from actstore.results.view import Results, current_results

METRICS = ("logit_diff", "kl", "loss")  # in the order that `measure_edits` gives them
_LOGIT_DIFF, _KL, _LOSS = range(len(METRICS))
BROKEN_LOSS = 1.0  # an edit that raises the mean loss by more than this has broken the model
_EDITS_PER_JOB = 60  # counting controls. Each job runs the unedited model too, and is recorded on its own


class Interventions(Analysis[list[BoundEdit]]):
    """The analysis that measures the edits of `intervene`."""

    name = "intervene"
    title = "Interventions"
    table = "interventions"
    settings_type = InterventionSettings
    has_cluster = True
    revision = 2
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

    def planned_results(self) -> list[PlannedEdits]:
        settings = {"controls": self.settings.controls}
        return plan_edits(self._session, self.name, self._edits, settings, digest_of_inputs(self._inputs))

    def jobs(self, missing: Sequence[PlannedEdits], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Share out the results among jobs, and begin a new job whenever one has reached `_EDITS_PER_JOB` edits."""
        groups: list[list[PlannedEdits]] = [[]]
        n_edits = 0
        for result in missing:
            if n_edits >= _EDITS_PER_JOB:
                groups.append([])
                n_edits = 0
            groups[-1].append(result)
            n_edits += len(result.subject) * (1 + self.settings.controls)
        for group in groups:
            yield Job(partial(self._measure, group), uses_every_core=True), self._record

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        return intervention_verdicts(rows)

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Warn of edits that broke the model, and of having too few controls for any edit to be significant."""
        broken = rows[rows["broken"].astype(bool) & (rows["control"] == "")]
        if len(broken):
            worst = broken.loc[broken["loss"].fillna(np.inf).idxmax()]
            yield (
                f"Warning: {len(broken)} edits raise the loss by over {BROKEN_LOSS:g}, most of all {worst['edit']} at "
                f"layer {worst['layer']}. They have broken the model, so their effect says little of the concept."
            )
        controls = settings.get("controls", 0)
        if 0 < controls < 1 / SIGNIFICANCE:
            yield f"With {controls} controls, p cannot fall below {SIGNIFICANCE}. That takes 20."
        yield from interval_caveats(rows[rows["control"] == ""], rows["p_by"].iloc[0])

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        probe_scores = current_results(results).scores  # which are of other runs than these results
        return intervention_figures(results.table(cls.table, run=run), probe_scores)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return intervention_listings(rows)

    def _measure(self, planned: Sequence[PlannedEdits]) -> list[dict[str, Any]]:
        """Run the model under these results' edits and their controls, and return their rows of the table."""
        from actstore.causal.measures import measure_edits

        all_edits: list[BoundEdit] = []
        group_sizes = [1]  # the unedited model, and then each edit together with its controls
        for result in planned:
            for bound in result.subject:
                group = [bound, *controls_of(bound, self.settings.controls)]
                all_edits += group
                group_sizes.append(len(group))
        sums = self._session.measure_by_text(partial(measure_edits, all_edits), self._inputs)
        unedited, *sums_by_edit = np.split(sums, np.cumsum(group_sizes)[:-1])

        rows = []
        for result in planned:
            key = result.keys[0]
            if not result.subject:
                rows += self._table_rows(key | UNEDITED_COLUMNS, unedited, unedited[0])
            for bound in result.subject:
                rows += self._table_rows(key | edit_columns(bound.edit), sums_by_edit.pop(0), unedited[0])
        return rows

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
