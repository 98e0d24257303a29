"""Draws and lists the results of `lens`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from actstore.figures.curves import plotted, series_names
from actstore.figures.drawing import SMALLEST_TEXT, Plot, draw_band, label_layer_axes, legend_below, panels, shade
from actstore.figures.layout import PAGE_INCHES
from actstore.figures.listing import Listing, cells_by_layer
from actstore.figures.styles import line_styles

_SERIES = ("model", "component", "map")
_TITLES = {
    "kl": ("KL from the model's own prediction", "nats"),
    "agreement": ("Same likeliest token", "share of tokens"),
    "loss": ("Loss on the next token", "nats"),
}
_MOST_GRIDS = 12
_MOST_CHARACTERS = 9  # in a cell
_POSITIONS_ACROSS = 9


def lens_figures(table: pd.DataFrame, tokens: pd.DataFrame) -> Iterator[Plot]:
    """Plot each measure by layer with its interval, and then a few texts' likeliest tokens by layer and position."""
    table = table.assign(series=series_names(table, _SERIES)).sort_values("layer", kind="stable")
    styles = line_styles(table)
    measures = _measures_in(table)
    figure, axes_list = panels(len(measures))
    for axes, measure in zip(axes_list, measures, strict=True):
        label_layer_axes(axes, *_TITLES[measure])
        for series, rows in table.groupby("series", sort=False):
            axes.plot(rows["layer"], rows[measure], label=series, **styles[series])
            draw_band(axes, rows["layer"], rows[f"{measure}_low"], rows[f"{measure}_high"], styles[series]["color"])
    legend_below(figure)
    numbers = plotted(table, "map", *(f"{measure}{suffix}" for measure in measures for suffix in ("", "_low", "_high")))
    yield Plot("lens", "Each layer read through the head", "Means over tokens, with 95% intervals.", figure, numbers)

    tokens = tokens.assign(series=series_names(tokens, _SERIES))
    grids = list(tokens.groupby(["series", "text"], sort=False))
    for number_of_grid, ((series, text), rows) in enumerate(grids[:_MOST_GRIDS]):
        yield _token_grid(f"lens-tokens-{number_of_grid}", f"Likeliest tokens of {series} in text {text}", rows)


def lens_verdicts(table: pd.DataFrame) -> Iterator[str]:
    """Say, for each model, component and map, from which layer on the lens mostly agrees with the model."""
    for series, rows in table.groupby(series_names(table, _SERIES), sort=False):
        rows = rows.sort_values("layer")
        agreeing = rows[rows["agreement"][::-1].cummin()[::-1] > 0.5]
        if not len(agreeing):
            best = rows.loc[rows["agreement"].fillna(0).idxmax()]
            yield f"{series}: the share of tokens that get the model's own likeliest one is at most {_share(best)}."
            continue
        first = agreeing.iloc[0]
        verdict = f"{series}: from layer {first['layer']} on, most tokens get the model's own likeliest one."
        before = rows[rows["layer"] < first["layer"]]
        shares = [_share(before.iloc[-1])] if len(before) else []
        yield f"{verdict} Their share is {' and '.join([*shares, _share(first)])}."


def _share(row: pd.Series) -> str:
    return f"{row['agreement']:.0%} at layer {row['layer']}"


def lens_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """List, for each model, component and map, every layer's measures with their intervals."""
    for series, rows in table.groupby(series_names(table, _SERIES), sort=False):
        first = rows.iloc[0]
        caption = f"Means over {first['n_tokens']:,} tokens of {first['n_texts']:,} texts, with the map {first['map']}."
        yield Listing(f"Lens of {series}", caption, cells_by_layer(rows, _measures_in(rows)))


def _token_grid(name: str, title: str, rows: pd.DataFrame) -> Plot:
    """Draw one text's likeliest token at each layer and position, shaded by its probability."""
    probabilities = rows.pivot(index="layer", columns="position", values="probability")
    likeliest = rows.pivot(index="layer", columns="position", values="likeliest")
    read = rows.drop_duplicates("position").sort_values("position")["token"]
    n_layers, n_positions = likeliest.shape
    firsts = range(0, n_positions, _POSITIONS_ACROSS)  # a long text goes on in a further panel
    figure, axes_list = panels(len(firsts), width=PAGE_INCHES, height=0.6 + 0.16 * n_layers)
    for axes, first in zip(axes_list, firsts, strict=True):
        shown = slice(first, first + _POSITIONS_ACROSS)
        shades = probabilities.iloc[:, shown].to_numpy()
        image = axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
        figure.colorbar(image, ax=axes, label="probability", aspect=30, pad=0.02)
        axes.set_xticks(range(shades.shape[1]), map(_shortened, read.iloc[shown]), fontsize=SMALLEST_TEXT)
        axes.set_yticks(range(n_layers), likeliest.index, fontsize=SMALLEST_TEXT)
        axes.set(xlabel="token read", ylabel="layer", xlim=(-0.5, min(n_positions, _POSITIONS_ACROSS) - 0.5))
        axes.spines[:].set_visible(False)
        for (row, column), probability in np.ndenumerate(shades):
            colour = shade("Greys", 0.0 if probability > 0.6 else 1.0)
            token = _shortened(likeliest.iat[row, first + column])
            axes.text(column, row, token, ha="center", va="center", size=SMALLEST_TEXT, c=colour, in_layout=False)
    return Plot(name, title, "What each layer predicts after each token.", figure, rows.drop(columns="series"))


def _shortened(token: str) -> str:
    """Spell a token for a narrow cell, with any line break made visible."""
    spelt = repr(token.strip(" ") or token)[1:-1]
    return spelt if len(spelt) <= _MOST_CHARACTERS else spelt[: _MOST_CHARACTERS - 1] + "…"


def _measures_in(table: pd.DataFrame) -> list[str]:
    """List the measures to show. A model that does not predict the next token has no loss."""
    return [measure for measure in _TITLES if table[measure].notna().any()]
