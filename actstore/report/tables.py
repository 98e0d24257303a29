"""Results as small tables of text, for the terminal and the page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from actstore.report.curves import is_per_head, over_seeds, series_names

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


@dataclass(frozen=True)
class Listing:
    """A table whose cells are already text."""

    title: str
    caption: str
    table: pd.DataFrame


def number(value: Any, spec: str = ".3f") -> str:
    return "–" if pd.isna(value) else format(value, spec)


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
            notes += [f"most frequent label of each form {first['type_accuracy']:.3f}"] * bool(
                first["type_accuracy"] != first["majority_accuracy"]
            )
        where = scores.loc[scores["model"] == model, "extraction_where"].iloc[0]
        site = f"{model} {component}" + {"": "", "each": ", best heads"}.get(heads, f", heads {heads}")
        title = f"{task}: {probe} on {site}" + f", tested on {test}" * (test != "test")
        yield Listing(title, "; ".join(notes + [f"extracted where {where}"] * bool(where)), pd.DataFrame(cells))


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
    caption = "* chosen on test, as there are no validation rows." * bool((rows["best_by"] == "test").any())
    return Listing("Summary", caption, pd.DataFrame(cells))


def dimensionality_listings(dimensionality: pd.DataFrame) -> Iterator[Listing]:
    for (model, component, task), rows in dimensionality.groupby(["model", "component", "task"], sort=False):
        columns = {"layer": "layer", **({"head": "head"} if rows["head"].ne("").any() else {})}
        columns |= {"id50": "ID50", "id70": "ID70", "id90": "ID90", "outlier_rows": "outlier rows"}
        cells = {title: rows[name].astype(str) for name, title in columns.items()}
        if rows["outlier_rows"].any():
            without = rows[[f"id{percent}_without_outliers" for percent in (50, 70, 90)]]
            cells["without them"] = without.astype(str).agg(" / ".join, axis=1)
        first = rows.iloc[0]
        caption = f"{first['n_rows']:,} rows of width {first['width']:,}"
        caption += f"; extracted where {first['extraction_where']}" * bool(first["extraction_where"])
        yield Listing(
            f"Dimensionality of {model} {component}" + f", {task} examples" * bool(task), caption, pd.DataFrame(cells)
        )


def steering_listings(steering: pd.DataFrame) -> Iterator[Listing]:
    for (series, task, method), rows in steering.groupby([series_names(steering), "task", "method"], sort=False):
        means = (
            rows.groupby(["layer", "strength"])[["flip_rate", "probability_change"]]
            .mean()
            .map(lambda own: number(own, ".2f"))
        )
        cells = (means["flip_rate"] + " / " + means["probability_change"]).unstack().add_prefix("strength ")
        yield Listing(f"Steering {task} in {series}: {method}", "Flip rate / probability change.", cells.reset_index())


def similarity_listings(similarity: pd.DataFrame) -> Iterator[Listing]:
    sides = ["model", "component", "other_model", "other_component"]
    for (model, component, other, other_component), rows in similarity.groupby(sides, sort=False):
        if (model, component) <= (other, other_component):
            cells = rows.pivot_table("cka", "layer", "other_layer", dropna=False).map(lambda own: number(own, ".2f"))
            yield Listing(
                f"CKA: {model} {component} (rows) and {other} {other_component} (columns)", "", cells.reset_index()
            )


def analogy_listings(analogies: pd.DataFrame) -> Iterator[Listing]:
    ranks = {"rank_whole_words": "whole words", "rank_subwords": "averaged subwords"}
    for model, rows in analogies.groupby("model", sort=False):
        cells = rows[["a", "b", "c", "d"]].assign(
            **{title: rows[name].map(lambda own: number(own, ",.0f")) for name, title in ranks.items()}
        )
        both = rows.dropna(subset=list(ranks))
        medians = " and ".join(f"{number(both[name].median(), 'g')} with {title}" for name, title in ranks.items())
        yield Listing(
            f"Rank of d for b - a + c in {model}",
            f"Median of the {len(both):,} that have both: {medians}.",
            cells.head(50),
        )


LISTED = {  # what makes listings of one run's rows of each table
    "scores": score_listings,
    "dimensionality": dimensionality_listings,
    "similarity": similarity_listings,
    "steering": steering_listings,
    "analogies": analogy_listings,
}
