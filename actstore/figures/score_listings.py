"""Probes' scores as tables of text."""

from collections.abc import Iterator

import pandas as pd

from actstore.figures.curves import is_per_head, over_seeds, series_names
from actstore.figures.listing import Listing, number

_BEST_HEADS_SHOWN = 10
_SCORE_HEADINGS = {
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "spearman": "Spearman",
    "auroc": "AUROC",
    "recall": "recall",
    "fpr": "FPR",
    "control": "control",
    "selectivity": "selectivity",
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
        cells["95% interval"] = rows["low"].map(number) + " " + rows["high"].map(number)
        cells |= {title: rows[name].map(number) for name, title in _SCORE_HEADINGS.items() if rows[name].notna().any()}
        first = rows.iloc[0]
        notes = [f"{first['n_train']:,.0f} train and {first['n_test']:,.0f} test examples"]
        if pd.notna(first["majority_accuracy"]):
            notes += [f"majority {first['majority_accuracy']:.3f}"]
            if first["type_accuracy"] != first["majority_accuracy"]:
                notes.append(f"most frequent label of each form {first['type_accuracy']:.3f}")
        if where := scores.loc[scores["model"] == model, "extraction_where"].iloc[0]:
            notes.append(f"extracted where {where}")
        site = f"{model} {component}" + {"": "", "each": ", best heads"}.get(heads, f", heads {heads}")
        title = f"{task}: {probe} on {site}" + ("" if test == "test" else f", tested on {test}")
        yield Listing(title, "; ".join(notes), pd.DataFrame(cells))


def summary_listing(summary: pd.DataFrame) -> Listing:
    rows = summary[~is_per_head(summary)]
    best = rows["accuracy"].fillna(rows["r2"])
    cells = {
        "task": rows["task"],
        "model": series_names(rows, ("model", "component", "head", "probe", "test", "seed")),
        "best layer": rows["best_layer"].astype(str) + rows["best_by"].map({"validation": "", "test": "*"}),
        "score": best.map(number),
        "tied layers": rows["tied_layers"],
        "expected layer": rows["expected_layer"].map(lambda value: number(value, ".1f")),
        "centre of gravity": rows["center_of_gravity"].map(lambda value: number(value, ".1f")),
    }
    caption = "* chosen on test, as there are no validation rows." if (rows["best_by"] == "test").any() else ""
    return Listing("Summary", caption, pd.DataFrame(cells))
