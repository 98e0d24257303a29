"""The audit: what could make a probe's best layer an artefact, each finding with its remedy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.models.finding.names import is_untrained, untrained_label
from actstore.options import format_numbers
from actstore.query.reading.outliers import OUTLIER_FACTOR
from actstore.results.differences import Read, SavedPredictions, Tested, difference
from actstore.results.measures import SIGNIFICANCE, TITLES
from actstore.results.summary import best_row, is_at_chance, measure_of
from actstore.results.tables import KEY

FEWEST_IN_TRAIN, FEWEST_IN_TEST, FEWEST_TO_VALIDATE = 10, 5, 20
_COLUMNS = [*KEY, "layer", "check", "passed", "finding", "remedy"]
_CURVE = ["run", "task", "test", "model", "component", "heads", "probe"]
_RIVALS = {
    "control": ("its control task", "Memorising may explain it. Use a simpler probe, or more varied examples."),
    "word": ("one word", "One word may give the label away. Balance it across the labels, or test without it."),
    "length": ("length", "Length may give the label away. Match the lengths across the labels."),
    "ngrams": ("n-grams", "The wording may give the label away. Test on examples that are worded otherwise."),
    "layer 0": ("layer 0", "The tokens alone may give the label. Use examples whose label depends on their context."),
    "untrained": ("the untrained model", "Training has not been shown to matter. Use examples that it fails on."),
}
_CLEAN = {
    "leak": "leak",
    "small classes": "small class",
    "small validation": "small validation set",
    "massive rows": "massive row",
    "convergence": "unconverged fit",
}


class Verdict(NamedTuple):
    check: str
    finding: str = ""  # empty where it passed
    remedy: str = ""


def audit(scores: pd.DataFrame, baselines: pd.DataFrame, runs: dict[str, Any], read: Read) -> pd.DataFrame:
    """A row for each check of each curve, at its first seed. Single heads are one curve."""
    if not len(scores):
        return pd.DataFrame(columns=_COLUMNS)
    scores = scores[
        scores["seed"] == scores.groupby([name for name in _CURVE if name != "heads"])["seed"].transform("min")
    ]
    each_head = scores["run"].map(lambda run: runs[run]["settings"].get("heads") == "each").astype(bool)
    scores, rows = scores.assign(heads=scores["head"].mask(each_head, "each")), []
    for (run, _), of_task in scores.groupby(["run", "task"], sort=False):
        task = _Task(of_task, baselines[baselines["run"] == run], runs[run], read)
        for _, curve in of_task.groupby(_CURVE, sort=False):
            if not task.is_baseline(curve["model"].iloc[0]):
                place = (best := best_row(curve))[[*KEY, "layer"]].tolist()
                rows += [[*place, v.check, not v.finding, *v[1:]] for v in task.verdicts(curve, best)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def audit_lines(table: pd.DataFrame) -> Iterator[tuple[str, str, bool]]:
    """Each line's task, its text and whether it is a finding. A finding that several curves share is said once."""
    curve = ["model", "component", "head", "probe", "test"]
    for task, rows in table.groupby("task", sort=False):
        failed, varying = rows[~rows["passed"]], [name for name in curve if rows[name].nunique() > 1]
        for _, alike in failed.groupby(["check", "remedy"], sort=False):
            first, others = alike.iloc[0], len(alike) - 1
            which = " ".join(
                f"{name} {first[name]}" if name in ("head", "test") else first[name] for name in varying if first[name]
            )
            more = f" The same goes for {others:,} more of its {len(rows.drop_duplicates(curve)):,} curves."
            if others and alike["finding"].nunique() == 1 and len(alike) == len(rows.drop_duplicates(curve)):
                which, others = "", 0
            opening = f"{task} ({which})" if which else task
            yield task, f"{opening}: {first['finding']} {first['remedy']}{more if others else ''}", True
        if not len(failed):
            checks = list(rows["check"].unique())
            beaten = [_RIVALS[check][0] if check in _RIVALS else check for check in checks if check not in _CLEAN]
            absent = [_CLEAN[check] for check in checks if check in _CLEAN]
            parts = [f"the best layer beats {_listed(beaten, 'and')}"] if beaten else []
            parts += [f"no {_listed(absent, 'or')} was found"] if absent else []
            yield task, f"{task}: {'; '.join(parts)}.", False


class _Task:
    """One task of one run."""

    def __init__(self, scores: pd.DataFrame, baselines: pd.DataFrame, entry: dict[str, Any], read: Read) -> None:
        run, task = scores.iloc[0][["run", "task"]]
        self._scores, self._baselines, self._entry = scores, baselines[baselines["task"] == task], entry
        self._saved, self._which = (
            SavedPredictions(read),
            ["model", "component", "head", "probe", "seed", "test", "layer"],
        )
        self._checks = read("checks", {"run": [run], "task": [task]}).set_index(self._which).sort_index()

    def is_baseline(self, model: str) -> bool:
        return is_untrained(model) and any(
            other != model and untrained_label(other) == model for other in self._scores["model"].unique()
        )

    def verdicts(self, curve: pd.DataFrame, best: pd.Series) -> Iterator[Verdict]:
        place = tuple(best[self._which])
        checks = self._checks.loc[place] if place in self._checks.index else pd.Series()  # format 1 has none
        yield from self._against_rivals(best, checks, len(curve))
        if len(checks):
            yield from _leaks(checks, best["test"], self._entry["settings"])
            yield from _small_classes(checks) if pd.notna(best["accuracy"]) else ()
            yield from _small_validation(checks) if len(curve) > 1 and pd.notna(best["validation_score"]) else ()
        yield from _massive_rows(curve, self._entry["extraction"]["bos"])
        yield from _convergence(curve)

    def _against_rivals(self, best: pd.Series, checks: pd.Series, among: int) -> Iterator[Verdict]:
        name = measure_of(best)
        ours = f"Layer {best['layer']} ({TITLES[name]} {best[name]:.3f})"
        chance = checks.get("chance", 0 if name == "r2" else best["majority_accuracy"])
        check = "the majority class" if name == "accuracy" else "chance"
        if at_chance := is_at_chance(best, among):
            remedy = "Claim nothing from this probe. Try more examples, another --pool or another --component."
            yield Verdict(check, f"{ours} {_shortfall(best[name], chance)} {check} ({chance:.3f}).", remedy)
        elif pd.isna(best.get(f"{name}_low")):
            yield Verdict(check, f"{ours} cannot be tested on so few texts or groups.", "Add more, or use --folds.")
        else:
            yield Verdict(check)
        rivals = {cue: (checks.get(cue), checks.get(f"p_{cue}")) for cue in ("control", "word", "length")}
        for rival, (score, p) in (rivals | dict(self._compared(best))).items():
            if pd.isna(p):
                continue
            title, remedy = _RIVALS[rival]
            if p < SIGNIFICANCE:
                yield Verdict(rival)
            elif rival == "layer 0" and best["layer"] == 0:
                yield Verdict(rival, f"{ours} is the best, so the model does no better than layer 0.", remedy)
            elif not at_chance or (rival in rivals and rival != "control" and score > best[name]):
                words = f" such as {checks['words']}" if rival == "word" and checks["words"] else ""
                yield Verdict(rival, f"{ours} {_shortfall(best[name], score)} {title}{words} ({score:.3f}).", remedy)

    def _compared(self, best: pd.Series) -> Iterator[tuple[str, tuple[float, float]]]:
        """With layer 0, the untrained model and any baselines, from saved predictions."""
        scores, name, model = self._scores, measure_of(best), best["model"]
        alike = scores[
            (scores[["component", "heads", "probe", "test"]] == best[["component", "heads", "probe", "test"]]).all(
                axis=1
            )
        ]
        rows = {}
        first = alike[(alike["model"] == model) & (alike["layer"] == 0)]
        if len(first) and self._entry["models"][model]["backend"] != "array" and (alike["layer"] > 0).any():
            rows["layer 0"] = first.iloc[0]
        if not is_untrained(model) and len(untrained := alike[alike["model"] == untrained_label(model)]):
            rows["untrained"] = best_row(untrained)
        baselines = self._baselines[(self._baselines[["seed", "test"]] == best[["seed", "test"]]).all(axis=1)]
        if not rows and not len(baselines):
            return
        tested: dict[Any, Tested] = dict(
            self._saved.tested(scores.loc[[*{best.name, *(row.name for row in rows.values())}]])
        )
        rivals = [(rival, row, tested.get(row.name)) for rival, row in rows.items()]
        for index, found in self._saved.tested(baselines, "baseline_predictions") if len(baselines) else ():
            rivals.append((baselines.loc[index, "baseline"], baselines.loc[index], found))
        for rival, row, theirs in rivals:
            if best.name in tested and theirs and np.isin(theirs.examples, tested[best.name].examples).any():
                yield rival, (row[name], difference(tested[best.name], theirs, name, quietly=True).p_if_better)


def _shortfall(ours: float, theirs: float) -> str:
    """A lead that the test cannot confirm may still be real."""
    return "is not significantly better than" if ours > theirs else "is no better than"


def _leaks(checks: pd.Series, test: str, settings: dict[str, Any]) -> Iterator[Verdict]:
    remedies = {
        "texts": "Remove the copies from one side, or draw the splits anew with --split-by text.",
        "groups": "Leave those groups out of one side with --where, or draw the splits anew with --split-by text.",
    }
    if settings["split_by"] == "example":
        remedies["texts"] = "--split-by text keeps each text on one side."
    found = [what for what in remedies if checks[f"shared_{what}"]]
    for what in found:
        count, share = checks[f"shared_{what}"], checks[f"share_in_shared_{what}"]
        things = "texts" if what == "texts" else f"groups of {checks['group_by']}"
        finding = (
            f"{count:,} identical {things} are both trained on and in {test}: a leak into {share:.1%} of its examples."
        )
        yield Verdict("leak", finding, remedies[what])
    if not found:
        yield Verdict("leak")


def _small_classes(checks: pd.Series) -> Iterator[Verdict]:
    if count := checks["small_classes"]:
        yield Verdict(
            "small classes",
            f"{count:,} {'class is' if count == 1 else 'classes are'} too small to judge, with under {FEWEST_IN_TRAIN} "
            f"train or {FEWEST_IN_TEST} test examples ({checks['smallest_classes']}).",
            "Add examples, use --folds, or leave rare labels out with --min-count.",
        )
    else:
        yield Verdict("small classes")


def _small_validation(checks: pd.Series) -> Iterator[Verdict]:
    if pd.isna(count := checks.get("n_validation")):  # which earlier releases did not record
        return
    if count < FEWEST_TO_VALIDATE:
        yield Verdict(
            "small validation",
            f"The best layer was chosen on only {count:.0f} validation examples, which is close to chance.",
            "Add examples, or use --folds.",
        )
    else:
        yield Verdict("small validation")


def _massive_rows(curve: pd.DataFrame, has_bos: bool) -> Iterator[Verdict]:
    counts = curve.reindex(columns=["outlier_rows", "outlier_test_rows"]).astype(float)
    if len(affected := curve[counts.sum(axis=1) > 0]):
        train, test = counts.max().fillna(0)
        yield Verdict(
            "massive rows",
            f"At layers {format_numbers(set(affected['layer']))}, up to {train:,.0f} training rows and {test:,.0f} "
            f"held-out rows have over {OUTLIER_FACTOR} times the median norm. Such massive rows can decide a fit.",
            "The command pca names them. Leave them out with --where and compare"
            + ("." if has_bos else ": they are usually a text's first token, which extracting with --bos avoids."),
        )
    elif counts.notna().any(axis=None):
        yield Verdict("massive rows")


def _convergence(curve: pd.DataFrame) -> Iterator[Verdict]:
    converged = curve.reindex(columns=["converged"])["converged"]
    if len(short := curve[converged < 1]):
        is_trained = "n_steps" in short and short["n_steps"].notna().any()
        remedy = (
            "Raise --epochs or --max-steps." if is_trained else "Give a larger --alpha, or the estimator more steps."
        )
        yield Verdict(
            "convergence", f"The fit did not converge at layers {format_numbers(set(short['layer']))}.", remedy
        )
    elif converged.notna().any():
        yield Verdict("convergence")


def _listed(names: list[str], joint: str) -> str:
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if len(names) > 1 else names[0]
