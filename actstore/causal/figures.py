"""Plots and tables of interventions, patching and attention, for the report and the terminal.

In `interventions.csv`, the unedited model's row has the `edit` "none". An edit's own row has an empty `control`, and
the row that sums up its random controls has the `control` "random".
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.causal.settings import BIAS, EMBEDDING
from actstore.figures.curves import by_layer_in_papers, head_in_words, plotted, series_names
from actstore.figures.drawing import STYLE, Plot, draw_band, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.layout import PAGE_INCHES, fix_layout
from actstore.figures.listing import Listing, format_intervals, number, with_interval
from actstore.figures.styles import line_styles
from actstore.messages import ActstoreError
from actstore.points import head_name

_PATCHES_LISTED = 10
_PATCHES_NAMED = 3  # in a verdict
_METRICS = {"logit_diff": "logit_diff (the answer's lead over any distractor)", "kl": "the KL from the plain model"}
_EFFECT_CAPTION = "Grey is the middle 95% of the random controls, and bars are 95% intervals over texts."


def with_filters_in_names(table: pd.DataFrame) -> pd.DataFrame:
    """Name a table's edits by their `where` if they differ in it, and not by the number that tells them apart."""
    is_edit = table["edit"] != "none"
    if "where" not in table or table.loc[is_edit, "where"].nunique() < 2:
        return table
    filters = (" where " + table["where"]).where(table["where"] != "", "")
    unnumbered = table["edit"].str.replace(r" [0-9]+$", "", regex=True)
    unnumbered = unnumbered.where(is_edit & unnumbered.isin(table.loc[is_edit, "edit"]), table["edit"])
    renamed = table.assign(edit=unnumbered + filters)
    place = [
        name for name in ("model", "edit", "component", "layer", "task", "strength", "control", "text") if name in table
    ]
    return table.assign(edit=table["edit"] + filters) if renamed.duplicated(place).any() else renamed


def intervention_verdicts(table: pd.DataFrame) -> Iterator[str]:
    """Give each edit's largest effect among those that leave the model working, and compare it with the controls."""
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
        metric = rows["p_by"].iloc[0]
        unedited = rows.loc[rows["edit"] == "none", metric]
        edited = rows[(rows["edit"] != "none") & (rows["control"] == "")]
        if not len(edited) or not len(unedited):
            continue
        edited = edited.assign(size=(edited[metric] - unedited.iloc[0]).abs().fillna(0))
        for series, tried in edited.groupby(series_names(edited, ("edit", "task", "source")), sort=False):
            row = tried.sort_values(["broken", "size"], ascending=[True, False]).iloc[0]
            strength = f", strength {row['strength']:g}," if row["strength"] != 1 else ""
            verdict = (
                f"{model}: {series} at {row['component']} {row['layers']}{strength} moves {_METRICS[metric]} "
                f"from {number(unedited.iloc[0])} to {with_interval(row, metric)}."
            )
            if pd.isna(row["p"]):
                verdict += " It has no random controls."
            else:
                verdict += f" It {'beats' if row['beats_controls'] else 'does not beat'} its random controls"
                verdict += f" (p = {row['p']:.3f})."
            if row["broken"]:
                verdict += " It breaks the model."
            elif len(tried) > 1:
                which = " that leaves the model working" if tried["broken"].any() else ""
                verdict += f" That is the largest effect{which}, of {len(tried)} that were tried."
            yield verdict


def intervention_figures(table: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    """Plot each model's effects by layer, and by strength if there are several. `scores` are the folder's probes'."""
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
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
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
        metric = rows["p_by"].iloc[0]
        edits = rows[rows["control"] == ""].reset_index(drop=True)
        edit_columns = ["edit", "component", "task", "layers", "strength"]
        controls = edits[edit_columns].merge(rows[rows["control"] != ""], how="left", on=edit_columns)

        cells = {"edit": edits["edit"]}
        if "source" in edits and edits["source"].ne("").any():
            cells["along"] = edits["source"]
        cells["at"] = (edits["component"] + " " + edits["layers"]).str.strip()
        if "heads" in edits and edits["heads"].ne("").any():
            cells["heads in papers"] = edits["heads"]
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


def patching_verdicts(table: pd.DataFrame) -> Iterator[str]:
    """Name the patches with the largest absolute effects, for each model and component."""
    for (model, component), rows in _patch_groups(table.dropna(subset="effect")):
        largest = rows.loc[rows["effect"].abs().nlargest(_PATCHES_NAMED).index]
        first, *others = (row for _, row in largest.iterrows())
        widest = rows.loc[rows["n_texts"].idxmax()]
        named = [f"{_site_in_words(first)} with {with_interval(first, 'effect')}{_own_gap(first, widest)}"]
        named += [f"{_site_in_words(row)} with {number(row['effect'])}{_own_gap(row, widest)}" for row in others]
        whole = f"{model}: {_METRICS['logit_diff']} is {number(widest['clean'])}"
        if component:
            whole += f" clean and {number(widest['corrupted'])} corrupted."
            yield f"{whole} The largest shares of that gap, by patching: {'; '.join(named)}."
        else:
            yield f"{whole}. The largest direct effects, in logits: {'; '.join(named)}."


def _own_gap(row: pd.Series, widest: pd.Series) -> str:
    """Say what a site's effect is a share of, if only some of the texts have that site."""
    if row["n_texts"] == widest["n_texts"]:
        return ""
    return (
        f" of the gap in the {row['n_texts']:,} texts that have it, which is {number(row['clean'] - row['corrupted'])}"
    )


def interval_caveats(rows: pd.DataFrame, name: str) -> Iterator[str]:
    """Say so if no row has an interval for this measure."""
    if rows[name].notna().any() and rows[f"{name}_low"].isna().all():
        yield f"{rows['n_texts'].max():,} texts are too few for an interval, counting identical ones once."


def _site_in_words(row: pd.Series) -> str:
    """Say what one row of `patching.csv` is about."""
    if row["component"] in (EMBEDDING, BIAS):
        return f"the {row['component']}"
    if row["head"]:
        return f"layer {row['layer']}, {head_in_words(row['layer'], row['head'])}"
    token = f" at “{row['token']}” ({row['position']})" if pd.notna(row["position"]) else ""
    return f"{row['component']} {row['layer']}{token}"


def patching_figures(table: pd.DataFrame) -> Iterator[Plot]:
    """Draw a heatmap of the effects for each model and component: layers against positions, or heads for `attn`.

    Direct effects get one for each model, with the MLPs beside the heads. All share one colour scale.
    """
    table = table[~table["component"].isin([EMBEDDING, BIAS])]
    limit = max(np.nan_to_num(table["effect"].abs().max()), 1e-3)
    digits = 2 if limit >= 0.1 else 3
    for (model, component), rows in _patch_groups(table):
        method = rows["method"].iloc[0]
        caption = f"By {method} patching: 0 is the corrupted run, and 1 the clean one."
        quantity = "effect"
        if method == "direct":
            caption = "What each part adds to logit_diff through the final norm alone."
            quantity = "effect in logits"
        by_position = rows["position"].notna().all()
        by_head = rows["head"].ne("").any()
        if by_position:
            labels = rows["token"] + " (" + rows["position"].astype(str) + ")"
            caption += " Tokens are one pair's, as clean / corrupted."
        else:
            labels = rows["head"].where(rows["head"] != "", rows["component"].replace("mlp_out", "MLP"))
        if _filter_of(rows):
            caption += f" Only tokens where {_filter_of(rows)} are patched."
        grid = rows.assign(column=labels).pivot(index="layer", columns="column", values="effect")
        grid = grid[list(dict.fromkeys(labels))][::-1]
        grid = grid.rename_axis(columns="token (position)" if by_position else "head" if by_head else None)
        if by_head:
            grid = by_layer_in_papers(grid)

        width = min(0.42 * grid.shape[1] + 2.0, PAGE_INCHES)
        height = min(0.2 * len(grid) + (1.3 if by_position else 0.9), 9)
        figure, (axes,) = panels(1, width=width, height=height)
        site = f"{model} {component}".strip()
        heatmap(axes, grid, site, quantity, digits=digits, cmap="RdBu_r", vmin=-limit, vmax=limit)
        title = f"Direct effects in {model}" if method == "direct" else f"Patching {component} of {model}"
        yield Plot(
            f"patching-{model}-{component or method}",
            title,
            caption,
            figure,
            plotted(rows, "position", "token", "effect"),
        )


def patching_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """Yield a table for each model and component, of the patches with the largest absolute effects."""
    for (model, component), rows in _patch_groups(table):
        largest = rows.loc[rows["effect"].abs().nlargest(_PATCHES_LISTED).index]
        cells = largest[["layer"] if component else ["component", "layer"]].copy()
        if rows["head"].ne("").any():
            cells["head"] = largest["head"]
            pairs = zip(largest["layer"], largest["head"], strict=True)
            cells["in papers"] = [head_name(layer, head) if head else "" for layer, head in pairs]
        if rows["position"].notna().all():
            cells[["position", "token"]] = largest[["position", "token"]]
        cells["effect"] = largest["effect"].map(number)
        cells["95% interval"] = _interval_cells(largest, "effect")
        if rows["n_texts"].nunique() > 1:
            cells["texts"] = largest["n_texts"]
        widest = rows.loc[rows["n_texts"].idxmax()]
        if component:
            title = f"Largest effects of patching {component} in {model}"
            caption = f"logit_diff is {widest['clean']:.3f} clean and {widest['corrupted']:.3f} corrupted."
        else:
            title = f"Largest direct effects in {model}"
            caption = f"In logits, of a logit_diff of {widest['clean']:.3f}."
        if _filter_of(rows):
            caption += f" Patched where {_filter_of(rows)}, in {widest['n_texts']:,} texts."
        yield Listing(title, f"{caption} patching.csv has every site.", cells)


def attention_figure(arrays: Sequence[Any], path: Path) -> None:
    """Save a heatmap of each head's weights for each text, from the arrays that `attention` returns."""
    import matplotlib

    patterns = [
        (text, array.sel(layer=layer, head=head))
        for text, array in enumerate(arrays)
        for layer in array["layer"].values
        for head in array["head"].values
    ]
    side = min(2.2 + 0.13 * max(array.sizes["key"] for array in arrays), 12)
    with matplotlib.rc_context(STYLE):
        figure, axes_list = panels(len(patterns), columns=len(patterns), width=side + 0.5, height=side, page=18)
        for axes, (text, pattern) in zip(axes_list, patterns, strict=False):
            title = f"layer {pattern['layer'].item()}, head {pattern['head'].item()} ({pattern['name'].item()})"
            if len(arrays) > 1:
                title = f"text {text}, {title}"
            heatmap(axes, pattern.to_pandas(), title, "weight", write=False, cmap="Blues", vmin=0, vmax=1)
        fix_layout(figure)
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise ActstoreError(f"Cannot write {path}: {error.strerror}.") from error


def _patch_groups(table: pd.DataFrame) -> Any:
    """Group the rows by model and component. Direct effects belong together, so their component is left empty."""
    components = table["component"].where(table["method"] != "direct", "")
    return table.groupby([table["model"], components], sort=False)


def _filter_of(rows: pd.DataFrame) -> str:
    """Return the filter that chose the patched tokens, if any. Older tables have no such column."""
    return str(rows["where"].iloc[0]) if "where" in rows else ""


def _interval_cells(rows: pd.DataFrame, name: str) -> pd.Series:
    """Format the columns `NAME_low` and `NAME_high` as one column of text."""
    return format_intervals(rows[f"{name}_low"], rows[f"{name}_high"])


def _plot_by_layer(model: str, edited: pd.DataFrame, metric: str, unedited_value: float, scores: pd.DataFrame) -> Plot:
    """Plot the metric by layer, in a panel for each edit and strength, after one for any probes of the same task."""
    groups = edited.groupby(["series", "strength"])
    probe_scores = _scores_of_related_probes(scores, model, edited)
    n_panels = len(groups) + 1 if len(probe_scores) else len(groups)
    figure, axes_list = panels(n_panels)
    numbers = [_effect_numbers(edited, metric, unedited_value)]
    if len(probe_scores):
        numbers.append(_draw_probe_accuracy(axes_list.pop(0), probe_scores, model, edited["task"].iloc[0]))
    shows_strength = edited["strength"].ne(1).any()
    for axes, ((series, strength), rows) in zip(axes_list, groups, strict=False):
        title = f"{series}, strength {strength:g}" if shows_strength else series
        label_layer_axes(axes, title, metric)
        _draw_effect(axes, rows, "layer", metric, unedited_value)
        axes.set_xlim(edited["layer"].min() - 0.5, edited["layer"].max() + 0.5)
    _share_scale(axes_list)
    legend_below(figure)
    return Plot(f"effect-by-layer-{model}", f"Effect by layer in {model}", _EFFECT_CAPTION, figure, pd.concat(numbers))


def _plot_by_strength(model: str, edited: pd.DataFrame, metric: str, unedited_value: float) -> Plot:
    """Plot the metric by strength, in a panel for each edit and layer."""
    groups = edited.groupby(["series", "layer"])
    figure, axes_list = panels(len(groups))
    for axes, ((series, layer), rows) in zip(axes_list, groups, strict=False):
        axes.set(title=f"{series}, layer {layer}", xlabel="strength", ylabel=metric)
        if not rows["strength"].eq(0).any():
            # At strength 0 every edit is the unedited model, so the lines pass through its value.
            values = dict.fromkeys([metric, f"{metric}_low", f"{metric}_high"], unedited_value)
            at_zero = rows.drop_duplicates("control").assign(strength=0.0, broken=False, **values)
            rows = pd.concat([rows, at_zero])
        _draw_effect(axes, rows, "strength", metric, unedited_value)
    _share_scale(axes_list)
    legend_below(figure)
    numbers = _effect_numbers(edited, metric, unedited_value)
    return Plot(f"effect-by-strength-{model}", f"Effect by strength in {model}", _EFFECT_CAPTION, figure, numbers)


def _effect_numbers(edited: pd.DataFrame, metric: str, unedited_value: float) -> pd.DataFrame:
    """Return the values that `_draw_effect` plots of these rows."""
    numbers = plotted(edited, "edit", "strength", "control", metric, f"{metric}_low", f"{metric}_high", "broken")
    return numbers.assign(plain_model=unedited_value)


def _share_scale(axes_list: Sequence[Any]) -> None:
    """Give panels the same y axis, so that their effects can be compared by eye."""
    limits = [limit for axes in axes_list for limit in axes.get_ylim()]
    for axes in axes_list:
        axes.set_ylim(min(limits), max(limits))


def _draw_effect(axes: Any, rows: pd.DataFrame, x: str, metric: str, unedited_value: float) -> None:
    """Draw an edit's metric against the column `x`, with its intervals, its controls' band and the unedited value."""
    edit = rows[rows["control"] == ""].sort_values(x)
    controls = rows[rows["control"] == "random"].sort_values(x)
    low = f"{metric}_low"
    high = f"{metric}_high"
    axes.axhline(unedited_value, color="black", linewidth=0.8, linestyle=":", label="plain model")
    if len(controls):
        draw_band(axes, controls[x], controls[low], controls[high], "#bbbbbb", 1, label="random controls", zorder=1)
    colour = line_styles(rows.assign(series=""))[""]["color"]  # the model's colour throughout the report
    if (edit[low] < edit[high]).any():
        axes.vlines(edit[x], edit[low], edit[high], color=colour, linewidth=0.8, label="95% interval")
    axes.plot(edit[x], edit[metric], marker="o", color=colour, label="edit")
    broken = edit[edit["broken"].astype(bool)]
    if len(broken):
        axes.plot(broken[x], broken[metric], "x", color="black", markersize=7, label="model broken")


def _scores_of_related_probes(scores: pd.DataFrame, model: str, edited: pd.DataFrame) -> pd.DataFrame:
    """Return the current scores for the first edit's task and component. Prefer the runs that the edits came from."""
    first = edited.iloc[0]
    is_same_site = (scores["model"] == model) & (scores["component"] == first["component"])
    scores = scores[is_same_site & (scores["task"] == first["task"])]
    if "source_run" in edited:
        is_source = scores["run"].isin(edited["source_run"])
        if is_source.any():
            return scores[is_source]
    return scores


def _draw_probe_accuracy(axes: Any, scores: pd.DataFrame, model: str, task: str) -> pd.DataFrame:
    """Draw each probe's accuracy by layer, averaged over seeds, and return those values."""
    label_layer_axes(axes, f"probes of {task}", "accuracy")
    names = series_names(scores, ("probe", "head", "test", "run"))
    curves = scores.groupby([names, "layer"])["accuracy"].mean().unstack(0)
    # The first style is left to the edits' lines, which share the legend.
    styles = line_styles(pd.DataFrame({"series": ["edit", *curves.columns], "model": model}))
    for name, curve in curves.items():
        axes.plot(curve.dropna(), label=name, **styles[name])
    numbers = curves.rename_axis(columns="probe").melt(value_name="accuracy", ignore_index=False)
    return numbers.dropna().reset_index().assign(model=model, task=task)
