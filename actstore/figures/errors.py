"""Draws the error analysis of the report: which examples a probe gets wrong, and at which layers.

An example's fate says how its prediction changes from the first layer to the last, such as `learned` or `lost`.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from actstore.figures.curves import heads_in_papers, is_earlier_checkpoint
from actstore.figures.drawing import SMALLEST_TEXT, Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.layout import PAGE_INCHES, inches, shortened, tick_labels, width_beside
from actstore.figures.listing import Listing
from actstore.figures.scored_text import Mark, ScoredText, lay_out
from actstore.figures.styles import colours, marker
from actstore.results import Results
from actstore.results.errors import FATES, ONE_OF_EACH, Errors, with_contexts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ANALYSES = 24
_MOST_MODELS = 4
_MOST_CLASSES = 20
_MOST_CONFUSIONS = 8
_MOST_MODEL_PAIRS = 30
_MOST_TAGS = 6
_EXAMPLES_PER_FATE = 3
_CHANGING_FATES = FATES[1:4]  # all but "always right" and "never right"


def error_items(results: Results, scores: pd.DataFrame) -> Iterator[Plot | Listing]:
    """Yield the figures and listings of one run's errors, for each single-label task, site, probe and test set.

    Only the first seed is used. A run with `--heads each` has none.
    """
    is_analysed = scores["accuracy"].notna() & scores["micro_f1"].isna() & ~is_earlier_checkpoint(scores)
    if results.runs[scores["run"].iloc[0]]["settings"].get("heads") == "each":
        return
    analyses = scores[is_analysed].groupby(["task", "component", "head", "probe", "test"], sort=False)
    if len(analyses) > _MOST_ANALYSES:
        caption = f"Of {len(analyses):,}, the first {_MOST_ANALYSES} are drawn. results.errors gives any other."
        yield Listing("Error analyses", caption, pd.DataFrame())
    for (task, component, head, probe, test), rows in islice(analyses, _MOST_ANALYSES):
        site = f"{component} head {head}" if head else component
        title = f"{task} with {probe} on {site}"
        name = f"errors {task} {probe} {site}"
        if test != "test":
            title += f", tested on {test}"
            name += f" on {test}"
        yield from _one_analysis(results, rows, name, title)


def _one_analysis(results: Results, rows: pd.DataFrame, name: str, title: str) -> Iterator[Plot | Listing]:
    """Yield the error figures and listings for these rows of scores. `name` and `title` start those of each item."""
    head = rows["head"].iloc[0]
    if head.isdecimal():
        yield Listing(f"{title}: errors", heads_in_papers(rows), pd.DataFrame())
    errors = results.errors(**{column: rows[column].iloc[0] for column in ONE_OF_EACH})
    fates = errors.fates()
    every_model = [model for model in fates["model"].unique() if model in set(rows["model"])]
    models = every_model[:_MOST_MODELS]
    if len(every_model) > len(models) or rows["seed"].nunique() > 1:
        caption = f"Drawn for seed {rows['seed'].iloc[0]}, and for {len(models)} of {len(every_model)} models."
        yield Listing(f"{title}: errors", caption, pd.DataFrame())
    yield _f1_by_class(errors, models, name, title)
    yield _scores_by_group(errors, models, name, title)
    yield _mistakes(errors, fates, models, name, title)
    yield _examples(errors, fates, models[0], title)
    shared = errors.shared().round(1).rename(columns=lambda column: column.replace("_", " "))
    if len(shared):
        caption = f"Each model at its best layer: {min(len(shared), _MOST_MODEL_PAIRS)} of {len(shared):,} pairs."
        yield Listing(f"{title}: errors that models share", caption, shared.head(_MOST_MODEL_PAIRS))


def _examples(errors: Errors, fates: pd.DataFrame, model: str, title: str) -> Listing:
    """List a few random examples of each fate in which a model's prediction changes between layers."""
    changing = fates[(fates["model"] == model) & fates["fate"].isin(_CHANGING_FATES)]
    shown = changing.sample(frac=1, random_state=0).groupby("fate").head(_EXAMPLES_PER_FATE)
    shown = shown.sort_values("fate", kind="stable")
    shown["path"] = shown["path"].str.replace("-", "−")  # as wide as a plus
    shown["context"] = [_marked(pieces) for pieces in with_contexts(errors, shown)["pieces"]]
    return Listing(
        f"{title}: examples in {model}",
        f"Up to {_EXAMPLES_PER_FATE} of each fate, drawn at random, with a + for each layer that is right.",
        shown[["fate", "path", "label", "context"]],
    )


def _marked(pieces: list[tuple[str, int]]) -> ScoredText:
    """Lay out an example's context, as `context_pieces` cuts it, with the example marked."""
    marks = []
    start = 0
    for piece, ranges in pieces:
        if ranges:
            marks.append(Mark(start, start + len(piece), "marked"))
        start += len(piece)
    return lay_out("".join(piece for piece, _ in pieces), marks)


def _f1_by_class(errors: Errors, models: list[str], name: str, title: str) -> Plot:
    """Draw a heatmap for each model, of the F1 of the most frequent classes at each layer."""
    f1 = errors.f1()
    frequent = f1.groupby("label")["examples"].max().nlargest(_MOST_CLASSES).index
    width = 1.2 + max(map(inches, tick_labels(frequent))) + 0.27 * f1["layer"].nunique()
    figure, axes_list = panels(
        len(models), columns=2, width=max(width, PAGE_INCHES / 2), height=0.9 + 0.17 * len(frequent)
    )
    for axes, model in zip(axes_list, models, strict=True):
        grid = f1[f1["model"] == model].pivot(index="label", columns="layer", values="f1").loc[frequent]
        heatmap(axes, grid.rename_axis(index=None), model, "F1", vmin=0, vmax=1)
    count = f1["label"].nunique()
    caption = (
        f"The {len(frequent)} most frequent of {count:,} classes." if count > len(frequent) else "Most frequent first."
    )
    return Plot(
        f"{name}-classes",
        f"{title}: F1 by class",
        caption,
        figure,
        f1.loc[f1["model"].isin(models) & f1["label"].isin(frequent), ["model", "layer", "label", "f1"]],
    )


def _scores_by_group(errors: Errors, models: list[str], name: str, title: str) -> Plot:
    """Draw each model's score by layer for groups of examples, in up to two panels.

    One groups them by the frequency of their form. The other is of the hard words of the two classes of tags, where the
    task has those, or else by part of speech.
    """

    def accuracy_by(grouping: str) -> pd.DataFrame:
        return errors.accuracy_by(grouping).rename(columns={grouping: "group", "accuracy": "score"})

    tables = {"frequency of the form": accuracy_by("frequency")}
    tags = errors.f1(hard_only=True).query("tag_class != ''")
    caption = "A form's frequency is counted in the corpus."
    if tags["tag_class"].nunique() == 2:
        by_class = tags.groupby(["model", "layer", "tag_class"], as_index=False)["f1"].mean()
        tables["mean F1 on hard words"] = by_class.rename(columns={"tag_class": "group", "f1": "score"})
        caption += f" Hard words are the {len(errors.hard_examples()):,} that some layer of some model gets wrong."
    elif "upos" in errors.groupings:
        by_tag = accuracy_by("upos")
        sizes = by_tag.groupby("group")["examples"].max()
        tables["part of speech"] = by_tag[by_tag["group"].isin(sizes.nlargest(_MOST_TAGS).index)]
        if len(sizes) > _MOST_TAGS:
            caption += f" The {_MOST_TAGS} most frequent of {len(sizes)} parts of speech are drawn."
    figure, axes_list = panels(len(models) * len(tables), columns=2, height=2.5)
    for axes, (model, heading) in zip(axes_list, product(models, tables), strict=True):
        label_layer_axes(axes, f"{model}: {heading}", "F1" if "F1" in heading else "accuracy")
        curves = tables[heading][tables[heading]["model"] == model].groupby("group", observed=True)
        for index, (colour, (group, curve)) in enumerate(zip(colours(len(curves)), curves, strict=True)):
            axes.plot(
                curve["layer"], curve["score"], marker=marker(index), color=colour, label=shortened(str(group), 24)
            )
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.27), ncols=3, fontsize=SMALLEST_TEXT, columnspacing=1)
    return Plot(
        f"{name}-groups",
        f"{title}: by kind of example",
        caption,
        figure,
        pd.concat(tables, names=["panel"]).reset_index(0).query("model in @models"),
    )


def _mistakes(errors: Errors, fates: pd.DataFrame, models: list[str], name: str, title: str) -> Plot:
    """Draw two bar charts for each model: its commonest confusions, and how many examples have each fate."""
    confusions = errors.confusions().query("model in @models").groupby("model").head(_MOST_CONFUSIONS)
    figure, axes_list = panels(2 * len(models), columns=2, width=width_beside(_confusion_labels(confusions)))
    numbers = [confusions]
    for left, right, model in zip(axes_list[::2], axes_list[1::2], models, strict=True):
        _draw_confusions(left, confusions[confusions["model"] == model], model)
        counts = fates.loc[fates["model"] == model, "fate"].value_counts().reindex(FATES, fill_value=0)
        numbers.append(pd.DataFrame({"model": model, "fate": FATES, "examples": counts.to_numpy()}))
        right.bar_label(right.barh(FATES, counts, color="#98a2ad"), padding=2, size=8)
        right.set(title=f"{model}: from first to last layer", xlabel="examples", xlim=(0, counts.max() * 1.15))
        right.invert_yaxis()
    legend_below(figure)
    return Plot(
        f"{name}-mistakes",
        f"{title}: mistakes",
        f"Up to {_MOST_CONFUSIONS} confusions are drawn. "
        "Lost: right somewhere, but wrong at the end. Relearned: right, wrong, then right.",
        figure,
        pd.concat(numbers, ignore_index=True).rename(columns={"layer": "parted_at"}),
    )


def _confusion_labels(confusions: pd.DataFrame) -> list[str]:
    pairs = zip(confusions["label"], confusions["predicted"], strict=True)
    return [f"{shortened(label, 36)} as {shortened(predicted, 36)}" for label, predicted in pairs]


def _draw_confusions(axes: Axes, confusions: pd.DataFrame, model: str) -> None:
    """Draw two bars for each pair of true and predicted labels: its mistakes in the earlier and in the later layers."""
    places = np.arange(len(confusions))
    earlier_colour, later_colour = colours(2)
    axes.barh(places - 0.2, confusions["before"], 0.4, color=earlier_colour, hatch="", label="earlier layers")
    axes.barh(places + 0.2, confusions["after"], 0.4, color=later_colour, hatch="///", label="later layers")
    axes.set_yticks(range(len(confusions)), tick_labels(_confusion_labels(confusions), 80))
    title = f"{model}: confusions"
    if len(confusions):
        title += f" before and after layer {confusions['layer'].iloc[0]:g}"
    axes.set(title=title, xlabel="mistakes, summed over layers")
    axes.invert_yaxis()
