"""The report's figures, for a notebook."""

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
    """A list that a notebook draws."""

    def _repr_html_(self) -> str:
        images = []
        for figure in self:
            figure.savefig(stream := io.BytesIO(), format="png", dpi=100)
            source = base64.b64encode(stream.getvalue()).decode()
            images.append(f'<p><img alt="{escape(str(figure.get_label()))}" src="data:image/png;base64,{source}"></p>')
        return "".join(images)


def models_in_order(results: Results) -> list[str]:
    """As the whole folder first saw them, so that each keeps its colour. Earlier checkpoints come last."""
    labels = list(
        dict.fromkeys(label for entry in Results(results._folder).runs.values() for label in entry.get("models", ()))
    )
    last = {label.partition("@")[0]: label for label in labels if "@" in label and not is_untrained(label)}
    return sorted(labels, key=lambda label: "@" in label and not is_untrained(label) and label not in last.values())


def figures_of(results: Results) -> list[Figure]:
    figures = _Figures()
    with matplotlib.rc_context(STYLE), with_models(models_in_order(results)):
        for run, entry in results.runs.items():
            for item in analysis_named(entry["analysis"]).figures(results, run, False):
                if isinstance(item, Plot):
                    fix_layout(item.figure)
                    item.figure.set_label(item.name)
                    figures.append(item.figure)
    return figures
