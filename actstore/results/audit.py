"""The audit, which checks whether a probe's best layer could be an artefact, and gives a remedy for each finding.

It works on curves. A curve is the rows of `scores.csv` that differ only in their layer. The audit refits nothing: it
reads the saved predictions, and the `checks` table that was recorded when the probes were fitted.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.models.finding.names import is_untrained, untrained_label
from actstore.options import format_numbers
from actstore.query.reading.outliers import OUTLIER_FACTOR
from actstore.results.differences import ReadTable, SavedPredictions, paired_difference
from actstore.results.measures import FEWEST_GROUPS, SIGNIFICANCE, TITLES
from actstore.results.summary import best_row, is_at_chance, measure_of
from actstore.results.tables import KEY

FEWEST_IN_TRAIN = 10
FEWEST_IN_TEST = 5
FEWEST_TO_VALIDATE = 20
_AUDIT_COLUMNS = [*KEY, "layer", "check", "passed", "finding", "remedy"]
# The columns that identify a curve. `heads` is `head`, except that it is "each" for all the heads of `--heads each`.
_CURVE_KEY = ["run", "task", "test", "model", "component", "heads", "probe"]
# The columns that tell apart one task's curves in the finished audit.
_AUDITED_CURVE_KEY = ["model", "component", "head", "probe", "test"]
# The columns that identify a row of the `checks` table, within one run and task.
_CHECKS_KEY = ["model", "component", "head", "probe", "seed", "test", "layer"]
# Baselines that predict the label from one word of the example, or from its length.
_SHORTCUTS = ("word", "length")
# The checks that compare the probe with a baseline: the baseline's title, and the remedy if the probe does not beat it.
_BASELINE_CHECKS = {
    "control": ("its control task", "Memorising may explain it. Use a simpler probe, or more varied examples."),
    "word": ("one word", "One word may give the label away. Balance it across the labels, or test without it."),
    "length": ("length", "Length may give the label away. Match the lengths across the labels."),
    "ngrams": ("n-grams", "The wording may give the label away. Test on examples that are worded otherwise."),
    "layer 0": ("layer 0", "The tokens alone may give the label. Use examples whose label depends on their context."),
    "untrained": ("the untrained model", "Training has not been shown to matter. Use examples that it fails on."),
}
# The checks that look for a problem, and what that problem is called in "no ... was found".
_PROBLEM_CHECKS = {
    "leak": "leak",
    "small classes": "small class",
    "small validation": "small validation set",
    "massive rows": "massive row",
    "convergence": "unconverged fit",
}
# The checks, from the one whose failure most undermines a result to the one whose failure least does.
_WORST_FIRST = (
    *("leak", "the majority class", "chance", "word", "length", "ngrams", "control", "untrained", "layer 0"),
    *("convergence", "massive rows", "small validation", "small classes"),
)
_MOST_NAMED = 6  # tasks or curves, in one line


class Verdict(NamedTuple):
    """The outcome of one check. Its `finding` and `remedy` are empty if the check passed."""

    check: str
    finding: str = ""
    remedy: str = ""


def audit(scores: pd.DataFrame, baselines: pd.DataFrame, runs: dict[str, Any], read: ReadTable) -> pd.DataFrame:
    """Return a table with a row for each check of each curve. `runs` is the content of `runs.json`.

    Only a curve's lowest seed is audited. All the heads of `--heads each` count as one curve.
    """
    if not len(scores):
        return pd.DataFrame(columns=_AUDIT_COLUMNS)
    lowest_seed = scores.groupby([name for name in _CURVE_KEY if name != "heads"])["seed"].transform("min")
    scores = scores[scores["seed"] == lowest_seed]
    is_per_head = scores["run"].map(lambda run: runs[run]["settings"].get("heads") == "each").astype(bool)
    scores = scores.assign(heads=scores["head"].mask(is_per_head, "each"))

    rows = []
    for (run, _), task_scores in scores.groupby(["run", "task"], sort=False):
        task_audit = _TaskAudit(task_scores, baselines[baselines["run"] == run], runs[run], read)
        for _, curve in task_scores.groupby(_CURVE_KEY, sort=False):
            if task_audit.is_untrained_baseline(curve["model"].iloc[0]):
                continue
            best = best_row(curve)
            key = best[[*KEY, "layer"]].tolist()
            for verdict in task_audit.verdicts(curve, best):
                passed = not verdict.finding
                rows.append([*key, verdict.check, passed, verdict.finding, verdict.remedy])
    return pd.DataFrame(rows, columns=_AUDIT_COLUMNS)


def audit_lines(table: pd.DataFrame) -> Iterator[tuple[str, bool]]:
    """Put the table that `audit` returns into sentences. Yield each line as `(text, is_finding)`.

    A finding gets one line for all the tasks and curves that share it, and the worst comes first. Then come the checks
    that each task passed in all its curves, with one line for the tasks that passed the same ones.
    """
    failed = table[~table["passed"].astype(bool)]
    findings = [failures for _, failures in failed.groupby(["check", "remedy"], sort=False)]
    for failures in sorted(findings, key=lambda failures: _WORST_FIRST.index(failures["check"].iloc[0])):
        yield _describe_failures(failures, table), True

    tasks_by_passes: dict[tuple[str, ...], list[str]] = {}
    for task, rows in table.groupby("task", sort=False):
        always_passed = rows.groupby("check", sort=False)["passed"].all()
        tasks_by_passes.setdefault(tuple(always_passed.index[always_passed]), []).append(task)
    for checks, tasks in tasks_by_passes.items():
        if checks:
            yield f"{_list_names(tasks)}: {_describe_passes(checks)}.", False


def _describe_failures(failures: pd.DataFrame, table: pd.DataFrame) -> str:
    """Give the first of a check's failures, say where it holds, and name the other tasks and curves that failed too."""
    first = failures.iloc[0]
    is_same = failures["finding"] == first["finding"]
    line = f"{_name_curves(failures[is_same], table)}: {first['finding']}"
    if not is_same.all():
        line += f" The same check fails for {_name_curves(failures[~is_same], table)}."
    return f"{line} {first['remedy']}"


def _name_curves(rows: pd.DataFrame, table: pd.DataFrame) -> str:
    """Name the curves of some rows of the audit. A task stands for all of its curves."""
    names = []
    for task, task_rows in rows.groupby("task", sort=False):
        all_curves = table[table["task"] == task].drop_duplicates(_AUDITED_CURVE_KEY)
        curves = task_rows.drop_duplicates(_AUDITED_CURVE_KEY)
        if len(curves) == len(all_curves):
            names.append(task)
            continue
        # A curve is named only by the columns in which the task's curves differ.
        columns = [name for name in _AUDITED_CURVE_KEY if all_curves[name].nunique() > 1]
        described = []
        for _, curve in curves.iterrows():
            words = [
                f"{name} {curve[name]}" if name in ("head", "test") else curve[name] for name in columns if curve[name]
            ]
            described.append(" ".join(words))
        names.append(f"{task} ({_list_names(described)})")
    return _list_names(names)


def _list_names(names: list[str]) -> str:
    """Join the first few names, and count the rest."""
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1:,} more"]
    return _join_words(names, "and")


def _describe_passes(checks: Sequence[str]) -> str:
    """Say which baselines the best layer beats, and which problems were looked for and not found."""
    beaten = []
    absent = []
    for check in checks:
        if check in _PROBLEM_CHECKS:
            absent.append(_PROBLEM_CHECKS[check])
        elif check in _BASELINE_CHECKS:
            title, _ = _BASELINE_CHECKS[check]
            beaten.append(title)
        else:
            beaten.append(check)  # chance, or the majority class
    clauses = []
    if beaten:
        clauses.append(f"the best layer beats {_join_words(beaten, 'and')}")
    if absent:
        clauses.append(f"no {_join_words(absent, 'or')} was found")
    return "; ".join(clauses)


class _TaskAudit:
    """Audits the curves of one task in one run.

    In its methods, `best` is the row of scores at a curve's best layer, and `checks` is that result's row of the
    `checks` table.
    """

    def __init__(self, scores: pd.DataFrame, baselines: pd.DataFrame, entry: dict[str, Any], read: ReadTable) -> None:
        """Take the task's scores, the run's rows of `baselines.csv`, and the run's entry in `runs.json`."""
        run, task = scores.iloc[0][["run", "task"]]
        self._scores = scores
        self._baselines = baselines[baselines["task"] == task]
        self._entry = entry
        self._saved = SavedPredictions(read)
        self._checks = read("checks", {"run": [run], "task": [task]}).set_index(_CHECKS_KEY).sort_index()

    def is_untrained_baseline(self, model: str) -> bool:
        """Tell whether this is the untrained copy of another probed model, and so is not audited itself."""
        if not is_untrained(model):
            return False
        return any(other != model and untrained_label(other) == model for other in self._scores["model"].unique())

    def verdicts(self, curve: pd.DataFrame, best: pd.Series) -> Iterator[Verdict]:
        """Run every check that applies to this curve."""
        key = tuple(best[_CHECKS_KEY])
        checks = self._checks.loc[key] if key in self._checks.index else pd.Series()  # format 1 has no checks
        at_chance = is_at_chance(best, len(curve))
        yield _check_chance(best, checks, at_chance)
        yield from self._check_baselines(best, checks, at_chance)
        if len(checks):
            yield from _check_leaks(checks, best["test"], self._entry["settings"])
            is_classification = pd.notna(best["accuracy"])
            if is_classification:
                yield _check_class_sizes(checks)
            if len(curve) > 1 and pd.notna(best["validation_score"]):
                yield from _check_validation_size(checks)
        yield from _check_massive_rows(curve, self._entry["extraction"]["bos"])
        yield from _check_convergence(curve)

    def _check_baselines(self, best: pd.Series, checks: pd.Series, at_chance: bool) -> Iterator[Verdict]:
        """Check that the best layer is significantly better than each baseline that it has been compared with."""
        best_score = best[measure_of(best)]
        comparisons = {name: (checks.get(name), checks.get(f"p_{name}")) for name in ("control", *_SHORTCUTS)}
        comparisons.update(self._compare_saved_predictions(best))
        for name, (score, p) in comparisons.items():
            if pd.isna(p):
                continue
            title, remedy = _BASELINE_CHECKS[name]
            if p < SIGNIFICANCE:
                if not at_chance:  # beating a baseline that is worse than chance shows nothing
                    yield Verdict(name)
            elif name == "layer 0" and best["layer"] == 0:
                finding = f"{_describe_best(best)} is the best, so the model does no better than layer 0."
                yield Verdict(name, finding, remedy)
            # A probe that is at chance already has a finding. Only a shortcut that outscores it is worth another.
            elif not at_chance or (name in _SHORTCUTS and score > best_score):
                if name == "word" and checks["words"]:
                    title += f" such as {checks['words']}"
                finding = f"{_describe_best(best)} {_not_better(best_score, score)} {title} ({score:.3f})."
                yield Verdict(name, finding, remedy)

    def _compare_saved_predictions(self, best: pd.Series) -> Iterator[tuple[str, tuple[float, float]]]:
        """Test the best layer against layer 0, the untrained model and the baselines in `baselines.csv`.

        Yield `(name, (score, p))` for each that shares test examples with it. p is 1 unless the best layer is better.
        """
        probe_rows = self._probes_that_are_baselines(best)
        is_same_split = (self._baselines[["seed", "test"]] == best[["seed", "test"]]).all(axis=1)
        baseline_rows = self._baselines[is_same_split]
        if not probe_rows and not len(baseline_rows):
            return

        # A row's `name` is its index in the table of scores.
        indices = {best.name, *(row.name for row in probe_rows.values())}
        predictions = dict(self._saved.load(self._scores.loc[list(indices)]))
        baselines = [(name, row, predictions.get(row.name)) for name, row in probe_rows.items()]
        if len(baseline_rows):
            for index, loaded in self._saved.load(baseline_rows, "baseline_predictions"):
                row = baseline_rows.loc[index]
                baselines.append((row["baseline"], row, loaded))

        if best.name not in predictions:
            return
        ours = predictions[best.name]
        metric = measure_of(best)
        for name, row, theirs in baselines:
            if theirs is not None and np.isin(theirs.examples, ours.examples).any():
                p = paired_difference(ours, theirs, metric, quietly=True).p_if_better
                yield name, (row[metric], p)

    def _probes_that_are_baselines(self, best: pd.Series) -> dict[str, pd.Series]:
        """Return the scores of the same probe at "layer 0" and on the "untrained" model, where there are any."""
        model = best["model"]
        columns = ["component", "heads", "probe", "test"]
        same_probe = self._scores[(self._scores[columns] == best[columns]).all(axis=1)]
        rows = {}

        layer_0 = same_probe[(same_probe["model"] == model) & (same_probe["layer"] == 0)]
        has_later_layers = (same_probe["layer"] > 0).any()
        # Where the activations were given as an array, layer 0 need not be a model's embeddings.
        if len(layer_0) and has_later_layers and self._entry["models"][model]["backend"] != "array":
            rows["layer 0"] = layer_0.iloc[0]

        if not is_untrained(model):
            untrained = same_probe[same_probe["model"] == untrained_label(model)]
            if len(untrained):
                rows["untrained"] = best_row(untrained)
        return rows


def _check_chance(best: pd.Series, checks: pd.Series, at_chance: bool) -> Verdict:
    """Check that the best layer beats chance, which for accuracy is the majority class."""
    metric = measure_of(best)
    check = "the majority class" if metric == "accuracy" else "chance"
    if at_chance:
        chance = checks.get("chance", 0 if metric == "r2" else best["majority_accuracy"])
        finding = f"{_describe_best(best)} {_not_better(best[metric], chance)} {check} ({chance:.3f})."
        if best.get("p_chance", 1) < SIGNIFICANCE:
            finding += f" Its p of {best['p_chance']:.3f} is multiplied by the layers that it was chosen among."
        remedy = "Claim nothing from this probe. Try more examples, another --pool or another --component."
        return Verdict(check, finding, remedy)
    # Format 1 has no p-values, and is judged by its intervals.
    is_tested = pd.notna(best.get("p_chance" if len(checks) else f"{metric}_low"))
    if pd.isna(best[metric]):
        finding = f"The test examples of each split or fold have a single label, which gives no {TITLES[metric]}."
        return Verdict(check, finding, "Use fewer folds or more examples, or --choose-by another metric.")
    if not is_tested:
        finding = f"{_describe_best(best)} cannot be tested on under {FEWEST_GROUPS} texts or groups, or on one label."
        return Verdict(check, finding, "Add more, or use --folds.")
    return Verdict(check)


def _check_leaks(checks: pd.Series, test: str, settings: dict[str, Any]) -> Iterator[Verdict]:
    """Check that no text, and no group of `--group-by`, is both in the training set and in the test set."""
    remedies = {
        "texts": "Remove the copies from one side, or draw the splits anew with --split-by text.",
        "groups": "Leave those groups out of one side with --where, or draw the splits anew with --split-by text.",
    }
    if settings["split_by"] == "example":
        remedies["texts"] = "--split-by text keeps each text on one side."
    leaks = [kind for kind in remedies if checks[f"shared_{kind}"]]
    for kind in leaks:
        count = checks[f"shared_{kind}"]
        share = checks[f"share_in_shared_{kind}"]
        things = "texts" if kind == "texts" else f"groups of {checks['group_by']}"
        finding = (
            f"{count:,} identical {things} are both trained on and in {test}: a leak into {share:.1%} of its examples."
        )
        yield Verdict("leak", finding, remedies[kind])
    if not leaks:
        yield Verdict("leak")


def _check_class_sizes(checks: pd.Series) -> Verdict:
    """Check that every class has enough training and test examples."""
    count = checks["small_classes"]
    if not count:
        return Verdict("small classes")
    return Verdict(
        "small classes",
        f"{count:,} {'class is' if count == 1 else 'classes are'} too small to judge, with under {FEWEST_IN_TRAIN} "
        f"train or {FEWEST_IN_TEST} test examples ({checks['smallest_classes']}).",
        "Add examples, use --folds, or leave rare labels out with --min-count.",
    )


def _check_validation_size(checks: pd.Series) -> Iterator[Verdict]:
    """Check that the best layer was chosen on enough validation examples."""
    count = checks.get("n_validation")
    if pd.isna(count):  # earlier releases did not record it
        return
    if count < FEWEST_TO_VALIDATE:
        yield Verdict(
            "small validation",
            f"The best layer was chosen on only {count:.0f} validation examples, which is close to chance.",
            "Add examples, or use --folds.",
        )
    else:
        yield Verdict("small validation")


def _check_massive_rows(curve: pd.DataFrame, has_bos: bool) -> Iterator[Verdict]:
    """Check that no layer has activations with an outlying norm. Yield nothing if they were never counted."""
    counts = curve.reindex(columns=["outlier_rows", "outlier_test_rows"]).astype(float)
    affected = curve[counts.sum(axis=1) > 0]
    if len(affected):
        n_train, n_test = counts.max().fillna(0)
        finding = (
            f"At layers {format_numbers(set(affected['layer']))}, up to {n_train:,.0f} training rows and {n_test:,.0f} "
            f"held-out rows have over {OUTLIER_FACTOR} times the median norm. Such massive rows can decide a fit."
        )
        remedy = "The command pca names them. Leave them out with --where and compare"
        remedy += "." if has_bos else ": they are usually a text's first token, which extracting with --bos avoids."
        yield Verdict("massive rows", finding, remedy)
    elif counts.notna().any(axis=None):
        yield Verdict("massive rows")


def _check_convergence(curve: pd.DataFrame) -> Iterator[Verdict]:
    """Check that the fit converged at every layer. Yield nothing for a probe that does not report convergence."""
    converged = curve.reindex(columns=["converged"])["converged"]
    unconverged = curve[converged < 1]
    if len(unconverged):
        if "n_steps" in unconverged and unconverged["n_steps"].notna().any():
            remedy = "Raise --epochs or --max-steps."
        else:
            remedy = "Give a larger --alpha, or the estimator more steps."
        layers = format_numbers(set(unconverged["layer"]))
        yield Verdict("convergence", f"The fit did not converge at layers {layers}.", remedy)
    elif converged.notna().any():
        yield Verdict("convergence")


def _describe_best(best: pd.Series) -> str:
    """Return words such as `Layer 6 (accuracy 0.912)`."""
    metric = measure_of(best)
    return f"Layer {best['layer']} ({TITLES[metric]} {best[metric]:.3f})"


def _not_better(score: float, baseline_score: float) -> str:
    """Word a failed comparison. A higher score that is not significant may still be real, so it is put more gently."""
    return "is not significantly better than" if score > baseline_score else "is no better than"


def _join_words(words: list[str], conjunction: str) -> str:
    """Return words such as `a, b and c`."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
