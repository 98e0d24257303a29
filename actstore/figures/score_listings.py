"""Probes' scores as tables of text."""

from collections.abc import Iterator

import pandas as pd

from actstore.figures.curves import is_per_head, over_seeds, series_names, with_best_heads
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
    """A table per curve. Of single heads, only the best."""
    table = over_seeds(scores)
    per_head = is_per_head(table)
    table = table.assign(heads=table["head"].mask(per_head, "each"))
    for (model, component, heads, task, probe, test), rows in table.groupby(
        ["model", "component", "heads", "task", "probe", "test"], sort=False
    ):
        places = ["layer", "head"] if heads == "each" else ["layer"]
        rows = rows.nlargest(_BEST_HEADS_SHOWN, "score") if heads == "each" else rows.sort_values("layer")
        cells = {name: rows[name].astype(str) for name in places}
        cells["R2" if rows["accuracy"].isna().all() else "accuracy"] = rows["score"].map(number)
        cells["95% interval"] = format_intervals(rows["low"], rows["high"])
        cells |= {
            title: rows[name].map(number)
            for name, title in _SCORE_HEADINGS.items()
            if name in rows and rows[name].notna().any()
        }
        if "k" in cells:
            cells["k"] = rows["n_dimensions"].map("{:g}".format)
        first = rows.iloc[0]
        notes = [f"{first['n_train']:,.0f} train and {first['n_test']:,.0f} test examples"]
        if pd.notna(first["majority_accuracy"]):
            notes += [f"majority {first['majority_accuracy']:.3f}"]
            if first["type_accuracy"] != first["majority_accuracy"]:
                notes.append(f"most frequent label of each form {first['type_accuracy']:.3f}")
        if (seeds := scores["seed"].nunique()) > 1:
            notes.append(f"means over up to {seeds} seeds")
        if where := scores.loc[scores["model"] == model, "extraction_where"].iloc[0]:
            notes.append(f"extracted where {where}")
        site = f"{model} {component}" + {"": "", "each": ", best heads"}.get(heads, f", heads {heads}")
        title = f"{task}: {probe} on {site}" + ("" if test == "test" else f", tested on {test}")
        yield Listing(title, "; ".join(notes), pd.DataFrame(cells))


def summary_listing(summary: pd.DataFrame) -> Listing:
    """Of single heads, only the best."""
    rows = with_best_heads(summary)
    cells = {
        "task": rows["task"],
        "model": series_names(rows, ("model", "component", "head", "probe", "test", "seed")),
        "best layer": rows["best_layer"].astype(str) + rows["best_by"].map({"validation": "", "test": "*"}),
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
    return Listing("Summary", caption, pd.DataFrame(cells))


def further_listings(results: Results, run: str) -> Iterator[Listing]:
    """Of baselines, and of `sparse` at its best layer."""
    if len(rows := results.table("baselines", run=run)):
        cells = {"task": rows["task"], "baseline": series_names(rows, ("baseline", "test", "seed"))}
        yield Listing("Baselines", "They see the text, and no activations.", pd.DataFrame(cells | chosen_cells(rows)))
    if len(rows := results.table("sparsity", run=run)):
        best = with_best_heads(results.table("summary", run=run)).rename(columns={"best_layer": "layer"})
        rows = rows.merge(best[[*KEY, "layer"]])
        cells = {"task": rows["task"], "model": series_names(rows, ("model", "component", "head", "test", "seed"))}
        cells |= {"layer": rows["layer"], "k": rows["k"], **chosen_cells(rows)}
        cells["dimensions"] = rows["dimensions"].str.replace(r"^((?:\d+,){4}).+", r"\1…", regex=True)
        yield Listing("Sparse probes", "On the k best dimensions of the best layer.", pd.DataFrame(cells))


def chosen_cells(rows: pd.DataFrame) -> dict[str, pd.Series]:
    def of_measure(suffix: str) -> pd.Series:
        return pd.Series([row[row["chosen_by"] + suffix] for _, row in rows.iterrows()], rows.index, "Float64")

    return {
        "measure": rows["chosen_by"].map(TITLES),
        "score": of_measure("").map(number),
        "95% interval": format_intervals(of_measure("_low"), of_measure("_high")),
    }
