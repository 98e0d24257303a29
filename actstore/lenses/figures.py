"""Draws and lists the results of `lens`."""

from collections.abc import Iterator

import pandas as pd

from actstore.figures.curves import series_names
from actstore.figures.drawing import Plot, label_layer_axes, legend_below, panels, shade
from actstore.figures.listing import Listing, format_intervals, number
from actstore.figures.styles import line_styles

_SERIES = ("model", "component", "map")
_TITLES = {
    "kl": ("KL from the model's own prediction", "nats"),
    "agreement": ("Same likeliest token", "share of tokens"),
    "loss": ("Loss on the next token", "nats"),
}
_MOST_GRIDS = 12
_MOST_CHARACTERS = 9  # in a cell


def lens_figures(table: pd.DataFrame, tokens: pd.DataFrame) -> Iterator[Plot]:
    """Plot each measure by layer with its interval, and then a few texts' likeliest tokens by layer and position."""
    table = table.assign(series=series_names(table, _SERIES)).sort_values("layer", kind="stable")
    styles = line_styles(table)
    measures = _measures_in(table)
    figure, axes_list = panels(len(measures))
    for axes, measure in zip(axes_list, measures, strict=True):
        label_layer_axes(axes, *_TITLES[measure])
        for series, rows in table.groupby("series", sort=False):
            (line,) = axes.plot(rows["layer"], rows[measure], label=series, **styles[series])
            bounds = (rows[f"{measure}_low"], rows[f"{measure}_high"])
            axes.fill_between(rows["layer"], *bounds, color=line.get_color(), alpha=0.15, linewidth=0)
    legend_below(figure)
    yield Plot("lens", "Each layer read through the head", "Means over tokens, with 95% intervals.", figure)

    tokens = tokens.assign(series=series_names(tokens, _SERIES))
    grids = list(tokens.groupby(["series", "text"], sort=False))
    for number_of_grid, ((series, text), rows) in enumerate(grids[:_MOST_GRIDS]):
        yield _token_grid(f"lens-tokens-{number_of_grid}", f"Likeliest tokens of {series} in text {text}", rows)


def lens_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """List, for each model, component and map, every layer's measures with their intervals."""
    for series, rows in table.groupby(series_names(table, _SERIES), sort=False):
        cells = {"layer": rows["layer"]}
        for measure in _measures_in(rows):
            cells[measure] = rows[measure].map(number)
            cells[f"{measure} 95%"] = format_intervals(rows[f"{measure}_low"], rows[f"{measure}_high"])
        first = rows.iloc[0]
        caption = f"Means over {first['n_tokens']:,} tokens of {first['n_texts']:,} texts, with the map {first['map']}."
        yield Listing(f"Lens of {series}", caption, pd.DataFrame(cells))


def _token_grid(name: str, title: str, rows: pd.DataFrame) -> Plot:
    """Draw one text's likeliest token at each layer and position, shaded by its probability."""
    probabilities = rows.pivot(index="layer", columns="position", values="probability")
    likeliest = rows.pivot(index="layer", columns="position", values="likeliest")
    read = rows.drop_duplicates("position").sort_values("position")["token"]
    n_layers, n_positions = likeliest.shape
    figure, (axes,) = panels(1, width=1.4 + 0.6 * n_positions, height=0.9 + 0.2 * n_layers)
    image = axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    figure.colorbar(image, ax=axes, label="probability", aspect=30, pad=0.02)
    axes.set_xticks(range(n_positions), map(_shortened, read), fontsize=7)
    axes.set_yticks(range(n_layers), likeliest.index, fontsize=7)
    axes.set(xlabel="token read", ylabel="layer")
    axes.spines[:].set_visible(False)
    for row in range(n_layers):
        for column in range(n_positions):
            colour = shade("Greys", 0.0 if probabilities.iat[row, column] > 0.6 else 1.0)
            axes.text(column, row, _shortened(likeliest.iat[row, column]), ha="center", va="center", size=7, c=colour)
    return Plot(name, title, "What each layer predicts after each token.", figure, rows.drop(columns="series"))


def _shortened(token: str) -> str:
    """Spell a token for a narrow cell, with any line break made visible."""
    spelt = repr(token.strip(" ") or token)[1:-1]
    return spelt if len(spelt) <= _MOST_CHARACTERS else spelt[: _MOST_CHARACTERS - 1] + "…"


def _measures_in(table: pd.DataFrame) -> list[str]:
    """List the measures to show. A model that does not predict the next token has no loss."""
    return [measure for measure in _TITLES if table[measure].notna().any()]
