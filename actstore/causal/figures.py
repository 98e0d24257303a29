"""Interventions and patching, drawn and listed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from actstore.figures.curves import series_names
from actstore.figures.drawing import Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.listing import Listing, format_intervals, number
from actstore.figures.styles import line_styles
from actstore.results.view import without_superseded

_LARGEST_LISTED = 10
_BAND = "Grey is the middle 95% of the random controls, and bars are 95% intervals over texts."


def intervention_figures(table: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    for model, rows in table.groupby("model", sort=False):
        plain, edited, measure = rows[rows["edit"] == "none"], rows[rows["edit"] != "none"], rows["p_by"].iloc[0]
        if not len(edited) or not len(plain):
            continue
        edited = edited.assign(
            series=series_names(edited, ("edit", "component", "task", "source", "source_run")),
            layer=edited["layer"].astype(int),
        )
        yield _by_layer(model, edited, measure, plain[measure].iloc[0], scores)
        swept = edited[edited.groupby(["series", "layer"])["strength"].transform("nunique") > 1]
        if len(swept):
            yield _by_strength(model, swept, measure, plain[measure].iloc[0])


def intervention_listings(table: pd.DataFrame) -> Iterator[Listing]:
    for model, rows in table.groupby("model", sort=False):
        real, measure = rows[rows["control"] == ""].reset_index(drop=True), rows["p_by"].iloc[0]
        place = ["edit", "component", "task", "layers", "strength"]
        controls = real[place].merge(rows[rows["control"] != ""], "left", place)
        verdicts = real["beats_controls"].map({True: "yes", False: "no"}).where(real["p"].notna(), "–")
        cells = {
            "edit": real["edit"],
            **({"along": real["source"]} if "source" in real and real["source"].ne("").any() else {}),
            "at": (real["component"] + " " + real["layers"]).str.strip(),
            "strength": real["strength"].map("{:g}".format),
            measure: real[measure].map(number),
            "95% interval": _range(real, measure),
            "controls": _range(controls, measure),
            "p": real["p"].map(number),
            "beats them": verdicts,
            **{name: real[name].map(number) for name in ("kl", "loss") if name != measure},
            "": real["broken"].map({True: "broken", False: ""}),
        }
        caption = f"{rows['n_texts'].iloc[0]:,} texts. p asks how many random edits move {measure} at least as far."
        yield Listing(f"Interventions in {model}", caption, pd.DataFrame(cells))


def patching_figures(table: pd.DataFrame) -> Iterator[Plot]:
    for (model, component), rows in table.groupby(["model", "component"], sort=False):
        is_head = component == "attn"
        grid = rows.assign(site=rows["head" if is_head else "position"].astype(int)).pivot(
            index="layer", columns="site", values="effect"
        )
        if not is_head:
            tokens = rows.groupby("position")["token"].first()
            grid.columns = [f"{tokens[position]} ({position})" for position in grid.columns]
        width = max(5.0, min(0.42 * grid.shape[1] + 1.6, 14))
        height = min(0.24 * len(grid) + (1.0 if is_head else 2.2), 12)
        figure, (axes,) = panels(1, width=width, height=height)
        grid = grid.rename_axis(columns="head" if is_head else "token (position)")[::-1]
        most = max(grid.abs().max().max(), 1e-3)
        heatmap(axes, grid, f"{model} {component}", "effect", cmap="RdBu_r", vmin=-most, vmax=most)
        caption = f"By {rows['method'].iloc[0]} patching: 0 is the corrupted run, and 1 the clean one."
        caption += "" if is_head else " Tokens are one pair's, as clean / corrupted."
        yield Plot(f"patching-{model}-{component}", f"Patching {component} of {model}", caption, figure)


def patching_listings(table: pd.DataFrame) -> Iterator[Listing]:
    for (model, component), rows in table.groupby(["model", "component"], sort=False):
        largest = rows.loc[rows["effect"].abs().nlargest(_LARGEST_LISTED).index]
        cells = largest[["layer", *(["head"] if component == "attn" else ["position", "token"])]]
        cells = cells.assign(effect=largest["effect"].map(number), **{"95% interval": _range(largest, "effect")})
        first = rows.iloc[0]
        caption = f"logit_diff is {first['clean']:.3f} clean and {first['corrupted']:.3f} corrupted."
        caption += " patching.csv has every site."
        yield Listing(f"Largest effects of patching {component} in {model}", caption, cells)


def _range(rows: pd.DataFrame, name: str) -> pd.Series:
    return format_intervals(rows[f"{name}_low"], rows[f"{name}_high"])


def _draw(axes: Any, rows: pd.DataFrame, across: str, measure: str, plain: float) -> None:
    real, random = (rows[rows["control"] == control].sort_values(across) for control in ("", "random"))
    low, high = f"{measure}_low", f"{measure}_high"
    axes.axhline(plain, color="black", linewidth=0.8, linestyle=":", label="plain model")
    if len(random):
        axes.fill_between(
            random[across], random[low], random[high], color="#bbbbbb", linewidth=2, label="random controls"
        )
    colour = line_styles(rows.assign(series=""))[""]["color"]
    axes.vlines(real[across], real[low], real[high], color=colour, linewidth=0.8, label="95% interval")
    axes.plot(real[across], real[measure], marker="o", color=colour, label="edit")
    if len(broken := real[real["broken"].astype(bool)]):
        axes.plot(broken[across], broken[measure], "x", color="black", markersize=7, label="model broken")


def _by_layer(model: str, edited: pd.DataFrame, measure: str, plain: float, scores: pd.DataFrame) -> Plot:
    groups, first = edited.groupby(["series", "strength"]), edited.iloc[0]
    probed = without_superseded(scores)
    probed = probed[
        (probed["model"] == model) & (probed["task"] == first["task"]) & (probed["component"] == first["component"])
    ]
    if "source_run" in edited and probed["run"].isin(edited["source_run"]).any():
        probed = probed[probed["run"].isin(edited["source_run"])]
    figure, axes_list = panels(len(groups) + (1 if len(probed) else 0))
    if len(probed):
        axes = axes_list.pop(0)
        label_layer_axes(axes, f"probes of {first['task']}", "accuracy")
        curves = (
            probed.groupby([series_names(probed, ("probe", "head", "test", "run")), "layer"])["accuracy"]
            .mean()
            .unstack(0)
        )
        styles = line_styles(pd.DataFrame({"series": ["edit", *curves.columns], "model": model}))
        for name, curve in curves.items():
            axes.plot(curve.dropna(), label=name, **styles[name])
    for axes, ((series, strength), rows) in zip(axes_list, groups, strict=False):
        label_layer_axes(
            axes, f"{series}, strength {strength:g}" if edited["strength"].ne(1).any() else series, measure
        )
        _draw(axes, rows, "layer", measure, plain)
    legend_below(figure)
    return Plot(f"effect-by-layer-{model}", f"Effect by layer in {model}", _BAND, figure)


def _by_strength(model: str, swept: pd.DataFrame, measure: str, plain: float) -> Plot:
    groups = swept.groupby(["series", "layer"])
    figure, axes_list = panels(len(groups), columns=4, width=2.7, height=2.3)
    for axes, ((series, layer), rows) in zip(axes_list, groups, strict=False):
        axes.set(title=f"{series}, layer {layer}", xlabel="strength", ylabel=measure)
        # At strength 0 every edit is the plain model, so lines pass through it.
        at_zero = {"strength": 0.0, measure: plain, f"{measure}_low": plain, f"{measure}_high": plain, "broken": False}
        origin = rows.drop_duplicates("control").assign(**at_zero)
        _draw(axes, rows if rows["strength"].eq(0).any() else pd.concat([rows, origin]), "strength", measure, plain)
    legend_below(figure)
    return Plot(f"effect-by-strength-{model}", f"Effect by strength in {model}", _BAND, figure)
