"""Plots and tables of the results of interventions and patching, for the report and the terminal.

In `interventions.csv`, the unedited model's row has the `edit` "none". An edit's own row has an empty `control`, and
the row that sums up its random controls has the `control` "random".
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from actstore.figures.curves import series_names
from actstore.figures.drawing import Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.listing import Listing, format_intervals, number
from actstore.figures.styles import line_styles
from actstore.results.view import without_superseded

_PATCHES_LISTED = 10
_EFFECT_CAPTION = "Grey is the middle 95% of the random controls, and bars are 95% intervals over texts."


def intervention_figures(table: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    """Plot each model's effects by layer, and by strength if there are several. `scores` are the folder's probes'."""
    for model, rows in table.groupby("model", sort=False):
        unedited = rows[rows["edit"] == "none"]
        edited = rows[rows["edit"] != "none"]
        if not len(edited) or not len(unedited):
            continue
        metric = rows["p_by"].iloc[0]
        unedited_value = unedited[metric].iloc[0]
        edited = edited.assign(
            series=series_names(edited, ("edit", "component", "task", "source", "source_run")),
            layer=edited["layer"].astype(int),
        )
        yield _plot_by_layer(model, edited, metric, unedited_value, scores)
        has_several_strengths = edited.groupby(["series", "layer"])["strength"].transform("nunique") > 1
        if has_several_strengths.any():
            yield _plot_by_strength(model, edited[has_several_strengths], metric, unedited_value)


def intervention_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """Yield a table for each model, with a row for each edit that shows its effect beside that of its controls."""
    for model, rows in table.groupby("model", sort=False):
        metric = rows["p_by"].iloc[0]
        edits = rows[rows["control"] == ""].reset_index(drop=True)
        edit_columns = ["edit", "component", "task", "layers", "strength"]
        controls = edits[edit_columns].merge(rows[rows["control"] != ""], how="left", on=edit_columns)

        cells = {"edit": edits["edit"]}
        if "source" in edits and edits["source"].ne("").any():
            cells["along"] = edits["source"]
        cells["at"] = (edits["component"] + " " + edits["layers"]).str.strip()
        cells["strength"] = edits["strength"].map("{:g}".format)
        cells[metric] = edits[metric].map(number)
        cells["95% interval"] = _interval_cells(edits, metric)
        cells["controls"] = _interval_cells(controls, metric)
        cells["p"] = edits["p"].map(number)
        cells["beats them"] = edits["beats_controls"].map({True: "yes", False: "no"}).where(edits["p"].notna(), "–")
        for name in ("kl", "loss"):
            if name != metric:
                cells[name] = edits[name].map(number)
        cells[""] = edits["broken"].map({True: "broken", False: ""})
        caption = f"{rows['n_texts'].iloc[0]:,} texts. p asks how many random edits move {metric} at least as far."
        yield Listing(f"Interventions in {model}", caption, pd.DataFrame(cells))


def patching_figures(table: pd.DataFrame) -> Iterator[Plot]:
    """Draw a heatmap of the effects for each model and component: layers against positions, or heads for `attn`."""
    for (model, component), rows in table.groupby(["model", "component"], sort=False):
        by_head = component == "attn"
        columns = rows["head" if by_head else "position"].astype(int)
        grid = rows.assign(column=columns).pivot(index="layer", columns="column", values="effect")
        caption = f"By {rows['method'].iloc[0]} patching: 0 is the corrupted run, and 1 the clean one."
        if not by_head:
            tokens = rows.groupby("position")["token"].first()
            grid.columns = [f"{tokens[position]} ({position})" for position in grid.columns]
            caption += " Tokens are one pair's, as clean / corrupted."
        grid = grid.rename_axis(columns="head" if by_head else "token (position)")[::-1]

        width = max(5.0, min(0.42 * grid.shape[1] + 1.6, 14))
        height = min(0.24 * len(grid) + (1.0 if by_head else 2.2), 12)
        figure, (axes,) = panels(1, width=width, height=height)
        limit = max(grid.abs().max().max(), 1e-3)
        heatmap(axes, grid, f"{model} {component}", "effect", cmap="RdBu_r", vmin=-limit, vmax=limit)
        yield Plot(f"patching-{model}-{component}", f"Patching {component} of {model}", caption, figure)


def patching_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """Yield a table for each model and component, of the patches with the largest absolute effects."""
    for (model, component), rows in table.groupby(["model", "component"], sort=False):
        largest = rows.loc[rows["effect"].abs().nlargest(_PATCHES_LISTED).index]
        label_columns = ["layer", "head"] if component == "attn" else ["layer", "position", "token"]
        numbers = {"effect": largest["effect"].map(number), "95% interval": _interval_cells(largest, "effect")}
        cells = largest[label_columns].assign(**numbers)
        first = rows.iloc[0]
        caption = f"logit_diff is {first['clean']:.3f} clean and {first['corrupted']:.3f} corrupted."
        caption += " patching.csv has every site."
        yield Listing(f"Largest effects of patching {component} in {model}", caption, cells)


def _interval_cells(rows: pd.DataFrame, name: str) -> pd.Series:
    """Format the columns `NAME_low` and `NAME_high` as one column of text."""
    return format_intervals(rows[f"{name}_low"], rows[f"{name}_high"])


def _plot_by_layer(model: str, edited: pd.DataFrame, metric: str, unedited_value: float, scores: pd.DataFrame) -> Plot:
    """Plot the metric by layer, in a panel for each edit and strength, after one for any probes of the same task."""
    groups = edited.groupby(["series", "strength"])
    probe_scores = _scores_of_related_probes(scores, model, edited)
    n_panels = len(groups) + 1 if len(probe_scores) else len(groups)
    figure, axes_list = panels(n_panels)
    if len(probe_scores):
        _draw_probe_accuracy(axes_list.pop(0), probe_scores, model, edited["task"].iloc[0])
    shows_strength = edited["strength"].ne(1).any()
    for axes, ((series, strength), rows) in zip(axes_list, groups, strict=False):
        title = f"{series}, strength {strength:g}" if shows_strength else series
        label_layer_axes(axes, title, metric)
        _draw_effect(axes, rows, "layer", metric, unedited_value)
    legend_below(figure)
    return Plot(f"effect-by-layer-{model}", f"Effect by layer in {model}", _EFFECT_CAPTION, figure)


def _plot_by_strength(model: str, edited: pd.DataFrame, metric: str, unedited_value: float) -> Plot:
    """Plot the metric by strength, in a panel for each edit and layer."""
    groups = edited.groupby(["series", "layer"])
    figure, axes_list = panels(len(groups), columns=4, width=2.7, height=2.3)
    for axes, ((series, layer), rows) in zip(axes_list, groups, strict=False):
        axes.set(title=f"{series}, layer {layer}", xlabel="strength", ylabel=metric)
        if not rows["strength"].eq(0).any():
            # At strength 0 every edit is the unedited model, so the lines pass through its value.
            values = dict.fromkeys([metric, f"{metric}_low", f"{metric}_high"], unedited_value)
            at_zero = rows.drop_duplicates("control").assign(strength=0.0, broken=False, **values)
            rows = pd.concat([rows, at_zero])
        _draw_effect(axes, rows, "strength", metric, unedited_value)
    legend_below(figure)
    return Plot(f"effect-by-strength-{model}", f"Effect by strength in {model}", _EFFECT_CAPTION, figure)


def _draw_effect(axes: Any, rows: pd.DataFrame, x: str, metric: str, unedited_value: float) -> None:
    """Draw an edit's metric against the column `x`, with its intervals, its controls' band and the unedited value."""
    edit = rows[rows["control"] == ""].sort_values(x)
    controls = rows[rows["control"] == "random"].sort_values(x)
    low = f"{metric}_low"
    high = f"{metric}_high"
    axes.axhline(unedited_value, color="black", linewidth=0.8, linestyle=":", label="plain model")
    if len(controls):
        axes.fill_between(
            controls[x], controls[low], controls[high], color="#bbbbbb", linewidth=2, label="random controls"
        )
    colour = line_styles(rows.assign(series=""))[""]["color"]  # the model's colour throughout the report
    axes.vlines(edit[x], edit[low], edit[high], color=colour, linewidth=0.8, label="95% interval")
    axes.plot(edit[x], edit[metric], marker="o", color=colour, label="edit")
    broken = edit[edit["broken"].astype(bool)]
    if len(broken):
        axes.plot(broken[x], broken[metric], "x", color="black", markersize=7, label="model broken")


def _scores_of_related_probes(scores: pd.DataFrame, model: str, edited: pd.DataFrame) -> pd.DataFrame:
    """Return the current scores for the first edit's task and component. Prefer the runs that the edits came from."""
    first = edited.iloc[0]
    scores = without_superseded(scores)
    is_same_site = (scores["model"] == model) & (scores["component"] == first["component"])
    scores = scores[is_same_site & (scores["task"] == first["task"])]
    if "source_run" in edited:
        is_source = scores["run"].isin(edited["source_run"])
        if is_source.any():
            return scores[is_source]
    return scores


def _draw_probe_accuracy(axes: Any, scores: pd.DataFrame, model: str, task: str) -> None:
    """Draw each probe's accuracy by layer, averaged over seeds."""
    label_layer_axes(axes, f"probes of {task}", "accuracy")
    names = series_names(scores, ("probe", "head", "test", "run"))
    curves = scores.groupby([names, "layer"])["accuracy"].mean().unstack(0)
    # The first style is left to the edits' lines, which share the legend.
    styles = line_styles(pd.DataFrame({"series": ["edit", *curves.columns], "model": model}))
    for name, curve in curves.items():
        axes.plot(curve.dropna(), label=name, **styles[name])
