"""Lays out probes' scores as tables of text, for the terminal and the report."""

from collections.abc import Iterator

import pandas as pd

from actstore.figures.curves import is_per_head, names_in_papers, over_seeds, series_names, with_best_heads
from actstore.figures.listing import Listing, format_intervals, number
from actstore.results import Results
from actstore.results.measures import TITLES
from actstore.results.tables import KEY

_BEST_HEADS_SHOWN = 10
_SCORE_HEADINGS = {
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "spearman": "Spearman",
    "auroc": "AUROC",
    "average_precision": "AP",
    "recall": "recall",
    "fpr": "FPR",
    "control": "control",
    "selectivity": "selectivity",
    "compression": "compression",
    "n_dimensions": "k",
    "seed_sd": "seed SD",
}


def score_listings(scores: pd.DataFrame) -> Iterator[Listing]:
    """Yield a table of scores by layer for each curve, averaged over seeds. Single heads share a table of the best."""
    table = over_seeds(scores)
    table = table.assign(heads=table["head"].mask(is_per_head(table), "each"))
    curves = table.groupby(["model", "component", "heads", "task", "probe", "test"], sort=False)
    for (model, component, heads, task, probe, test), rows in curves:
        title = f"{task}: {probe} on {model} {component}"
        if heads == "each":
            title += ", best heads"
            rows = rows.nlargest(_BEST_HEADS_SHOWN, "score")
            cells = _score_cells(rows, ["layer", "head"])
        else:
            if heads:
                title += f", heads {heads}"
            rows = rows.sort_values("layer")
            cells = _score_cells(rows, ["layer"])
        if test != "test":
            title += f", tested on {test}"
        yield Listing(title, _curve_caption(rows.iloc[0], scores), cells)


def _score_cells(rows: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    """Format the key columns, the main score with its interval, and every other measure that some row has."""
    cells = {name: rows[name].astype(str) for name in key_columns}
    cells |= names_in_papers(rows)
    score_heading = "R2" if rows["accuracy"].isna().all() else "accuracy"
    cells[score_heading] = rows["score"].map(number)
    cells["95% interval"] = format_intervals(rows["low"], rows["high"])
    for name, heading in _SCORE_HEADINGS.items():
        if name in rows and rows[name].notna().any():
            cells[heading] = rows[name].map(number)
    if "k" in cells:
        cells["k"] = rows["n_dimensions"].map("{:g}".format)
    return pd.DataFrame(cells)


def _curve_caption(row: pd.Series, scores: pd.DataFrame) -> str:
    """Describe a curve's examples, baselines and seeds, from one of its rows and from all the run's `scores`."""
    notes = [f"{row['n_train']:,.0f} train and {row['n_test']:,.0f} test examples"]
    if pd.notna(row["majority_accuracy"]):
        notes.append(f"majority {row['majority_accuracy']:.3f}")
        if row["type_accuracy"] != row["majority_accuracy"]:
            notes.append(f"most frequent label of each form {row['type_accuracy']:.3f}")
    n_seeds = scores["seed"].nunique()
    if n_seeds > 1:
        notes.append(f"means over up to {n_seeds} seeds")
    where = scores.loc[scores["model"] == row["model"], "extraction_where"].iloc[0]
    if where:
        notes.append(f"extracted where {where}")
    return "; ".join(notes)


def summary_listing(summary: pd.DataFrame) -> Listing:
    """Return the table of each curve's best layer and its score there. Of single heads, only the best is listed."""
    rows = with_best_heads(summary)
    cells = {
        "task": rows["task"],
        "model": series_names(rows, ("model", "component", "head", "probe", "test", "seed")),
        "best layer": rows["best_layer"].astype(str) + rows["best_by"].map({"validation": "", "test": "*"}),
        **names_in_papers(rows, "best_layer"),
        "tied layers": rows["tied_layers"],
        **chosen_cells(rows),
        "majority": rows["majority_accuracy"].map(number),
        "selectivity": rows["selectivity"].map(number),
        "expected layer": rows["expected_layer"].map(lambda value: number(value, ".1f")),
        "centre of gravity": rows["center_of_gravity"].map(lambda value: number(value, ".1f")),
    }
    caption = "The best layer is chosen on validation examples, and scored on test examples."
    if len(rows) < len(summary):
        caption += " Of single heads, only the best is listed."
    if (rows["best_by"] == "test").any():
        caption += " * Chosen on test, as there are no validation rows, so its score is too high."
    return Listing("Summary", caption, pd.DataFrame(cells), is_folded=True)


def further_listings(results: Results, run: str) -> Iterator[Listing]:
    """Yield the tables of a run's baselines, and of its sparse probes at their best layer, if it has those."""
    baselines = results.table("baselines", run=run)
    if len(baselines):
        cells = {"task": baselines["task"], "baseline": series_names(baselines, ("baseline", "test", "seed"))}
        cells |= chosen_cells(baselines)
        yield Listing("Baselines", "They see the text, and no activations.", pd.DataFrame(cells), is_folded=True)
    sparsity = results.table("sparsity", run=run)
    if len(sparsity):
        best = with_best_heads(results.table("summary", run=run)).rename(columns={"best_layer": "layer"})
        rows = sparsity.merge(best[[*KEY, "layer"]])
        cells = {"task": rows["task"], "model": series_names(rows, ("model", "component", "head", "test", "seed"))}
        cells |= {"layer": rows["layer"], **names_in_papers(rows), "k": rows["k"], **chosen_cells(rows)}
        cells["dimensions"] = rows["dimensions"].str.replace(r"^((?:\d+,){4}).+", r"\1…", regex=True)  # the first four
        yield Listing("Sparse probes", "On the k best dimensions of the best layer.", pd.DataFrame(cells))


def chosen_cells(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the name, score and interval, as columns of text, of the measure in each row's `chosen_by`.

    That is the measure by which its best layer was chosen.
    """

    def chosen_values(suffix: str) -> pd.Series:
        return pd.Series([row[row["chosen_by"] + suffix] for _, row in rows.iterrows()], rows.index, "Float64")

    return {
        "measure": rows["chosen_by"].map(TITLES),
        "score": chosen_values("").map(number),
        "95% interval": format_intervals(chosen_values("_low"), chosen_values("_high")),
    }
