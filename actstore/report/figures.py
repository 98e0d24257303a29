"""Draws the report's figures for a notebook, which is what `Results.plot` returns."""

import base64
import io
from html import escape

import matplotlib
from matplotlib.figure import Figure

from actstore.figures.drawing import STYLE, Plot
from actstore.figures.layout import fix_layout
from actstore.figures.styles import with_models
from actstore.models.finding.names import is_untrained
from actstore.registry import analysis_named
from actstore.results import Results


class _Figures(list[Figure]):
    """A list of figures that a notebook shows as images."""

    def _repr_html_(self) -> str:
        images = []
        for figure in self:
            stream = io.BytesIO()
            figure.savefig(stream, format="png", dpi=100)
            source = base64.b64encode(stream.getvalue()).decode()
            images.append(f'<p><img alt="{escape(str(figure.get_label()))}" src="data:image/png;base64,{source}"></p>')
        return "".join(images)


def models_in_order(results: Results) -> list[str]:
    """Return the labels of all models in the results' folder, in the order that gives each its colour.

    That is the order in which the folder first saw them, so that each keeps its colour, with earlier checkpoints last.
    """
    every_run = Results(results._folder).runs.values()
    labels = list(dict.fromkeys(label for entry in every_run for label in entry.get("models", ())))
    checkpoints = [label for label in labels if "@" in label and not is_untrained(label)]
    last_of_each_model = {label.partition("@")[0]: label for label in checkpoints}
    earlier = set(checkpoints) - set(last_of_each_model.values())
    return sorted(labels, key=lambda label: label in earlier)


def figures_of(results: Results) -> list[Figure]:
    """Draw the figures of every run in the results, except those that only a full report has."""
    figures = _Figures()
    with matplotlib.rc_context(STYLE), with_models(models_in_order(results)):
        for run, entry in results.runs.items():
            for item in analysis_named(entry["analysis"]).figures(results, run, False):
                if isinstance(item, Plot):
                    fix_layout(item.figure)
                    item.figure.set_label(item.name)
                    figures.append(item.figure)
    return figures
