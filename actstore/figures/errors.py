"""Figures and examples of the error analysis."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from actstore.figures.curves import is_earlier_checkpoint
from actstore.figures.drawing import Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.layout import shortened, tick_labels
from actstore.figures.listing import Listing
from actstore.figures.styles import colours, marker
from actstore.results import Results
from actstore.results.errors import FATES, ONE_OF_EACH, Errors

_MOST_MODELS, _MOST_CLASSES, _MOST_CONFUSIONS, _EXAMPLES_PER_FATE = 4, 20, 8, 3
_MOST_ANALYSES, _MOST_SHARED, _MOST_TAGS = 24, 30, 6


def error_items(results: Results, scores: pd.DataFrame) -> Iterator[Plot | Listing]:
    """For each task with classes, at each site, for each probe and test set, with its first seed."""
    has_classes = scores["accuracy"].notna() & scores["micro_f1"].isna() & ~is_earlier_checkpoint(scores)
    if results.runs[scores["run"].iloc[0]]["settings"].get("heads") == "each":
        return
    analyses = scores[has_classes].groupby(["task", "component", "head", "probe", "test"], sort=False)
    if len(analyses) > _MOST_ANALYSES:
        caption = f"Of {len(analyses):,}, the first {_MOST_ANALYSES} are drawn. results.errors gives any other."
        yield Listing("Error analyses", caption, pd.DataFrame())
    for (task, component, head, probe, test), rows in islice(analyses, _MOST_ANALYSES):
        errors = results.errors(**{name: rows[name].iloc[0] for name in ONE_OF_EACH})
        fates = errors.fates()
        every_model = [model for model in fates["model"].unique() if model in set(rows["model"])]
        models, site = every_model[:_MOST_MODELS], component + (f" head {head}" if head else "")
        title = f"{task} with {probe} on {site}" + ("" if test == "test" else f", tested on {test}")
        name = f"errors {task} {probe} {site}" + ("" if test == "test" else f" on {test}")
        if len(every_model) > len(models) or rows["seed"].nunique() > 1:
            caption = f"Drawn for seed {rows['seed'].iloc[0]}, and for {len(models)} of {len(every_model)} models."
            yield Listing(f"{title}: errors", caption, pd.DataFrame())
        yield _by_class(errors, models, name, title)
        yield _by_group(errors, models, name, title)
        yield _mistakes(errors, fates, models, name, title)
        changing = fates[(fates["model"] == models[0]) & fates["fate"].isin(FATES[1:4])]
        shown = changing.sample(frac=1, random_state=0).groupby("fate").head(_EXAMPLES_PER_FATE)
        shown = shown.sort_values("fate", kind="stable")
        shown["path"] = shown["path"].str.replace("-", "−")  # as wide as a plus
        yield Listing(
            f"{title}: examples in {models[0]}",
            f"Up to {_EXAMPLES_PER_FATE} of each fate, drawn at random, with a + for each layer that is right.",
            shown[["fate", "path", "label", "context"]],
        )
        shared = errors.shared().round(1).rename(columns=lambda column: column.replace("_", " "))
        if len(shared):
            caption = f"Each model at its best layer: {min(len(shared), _MOST_SHARED)} of {len(shared):,} pairs."
            yield Listing(f"{title}: errors that models share", caption, shared.head(_MOST_SHARED))


def _by_class(errors: Errors, models: list[str], name: str, title: str) -> Plot:
    f1 = errors.f1()
    frequent = f1.groupby("label")["examples"].max().nlargest(_MOST_CLASSES).index
    figure, axes_list = panels(len(models), columns=2, width=5.4, height=1.1 + 0.2 * len(frequent))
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
        f1,
    )


def _by_group(errors: Errors, models: list[str], name: str, title: str) -> Plot:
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
    figure, axes_list = panels(len(models) * len(tables), columns=2, width=5.0, height=2.4)
    for axes, (model, heading) in zip(
        axes_list, ((model, heading) for model in models for heading in tables), strict=True
    ):
        label_layer_axes(axes, f"{model}: {heading}", "F1" if "F1" in heading else "accuracy")
        curves = tables[heading][tables[heading]["model"] == model].groupby("group", observed=True)
        for index, (colour, (group, curve)) in enumerate(zip(colours(len(curves)), curves, strict=True)):
            axes.plot(
                curve["layer"], curve["score"], marker=marker(index), color=colour, label=shortened(str(group), 24)
            )
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return Plot(
        f"{name}-groups",
        f"{title}: by kind of example",
        caption,
        figure,
        pd.concat(tables, names=["panel"]).reset_index(0),
    )


def _mistakes(errors: Errors, fates: pd.DataFrame, models: list[str], name: str, title: str) -> Plot:
    confusions = errors.confusions()
    figure, axes_list = panels(2 * len(models), columns=2, width=5.0, height=2.5)
    for left, right, model in zip(axes_list[::2], axes_list[1::2], models, strict=True):
        frequent = confusions[confusions["model"] == model].head(_MOST_CONFUSIONS)
        for shift, side, colour in zip((-0.2, 0.2), ("before", "after"), colours(2), strict=True):
            left.barh(
                np.arange(len(frequent)) + shift,
                frequent[side],
                0.4,
                color=colour,
                hatch="///" * (side == "after"),
                label="earlier layers" if side == "before" else "later layers",
            )
        left.set_yticks(
            range(len(frequent)),
            tick_labels(
                (
                    f"{shortened(a, 36)} as {shortened(b, 36)}"
                    for a, b in zip(frequent["label"], frequent["predicted"], strict=True)
                ),
                80,
            ),
        )
        left.set(
            title=f"{model}: confusions"
            + (f" before and after layer {frequent['layer'].iloc[0]:g}" if len(frequent) else ""),
            xlabel="mistakes, summed over layers",
        )
        counts = fates.loc[fates["model"] == model, "fate"].value_counts().reindex(FATES, fill_value=0)
        right.bar_label(right.barh(FATES, counts, color="#98a2ad"), padding=2, size=8)
        right.set(title=f"{model}: from first to last layer", xlabel="examples", xlim=(0, counts.max() * 1.15))
        left.invert_yaxis()
        right.invert_yaxis()
    legend_below(figure)
    return Plot(
        f"{name}-mistakes",
        f"{title}: mistakes",
        f"Up to {_MOST_CONFUSIONS} confusions are drawn. "
        "Lost: right somewhere, but wrong at the end. Relearned: right, wrong, then right.",
        figure,
        confusions,
    )
