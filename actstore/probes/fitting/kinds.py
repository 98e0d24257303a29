"""The probes. Adding one is a module in `methods` and a row here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from actstore.compute.jobs import Job
from actstore.messages import ActstoreError
from actstore.probes.data.design import TaskData
from actstore.probes.fitting.problem import Outcome, Work
from actstore.probes.settings import ProbeSettings
from actstore.tasks.examples import SHAPES


@dataclass(frozen=True)
class Probe:
    name: str
    module: str  # imported only when used, since some need torch
    library: str | None  # what it uses a GPU through
    chooses: Callable[[ProbeSettings], bool] = lambda _: True  # whether it needs validation rows
    kinds: tuple[str, ...] = ("class", "set", "number")
    shapes: tuple[str, ...] = SHAPES
    is_linear: bool = False
    mixes_layers: bool = False
    reads_subwords: bool = False
    set_cutoff: float = 0.0  # the score from which a property holds
    most_classes: int | None = None
    most_rows: int | None = None  # of train; beyond it, it takes a sample

    def jobs(self, work: Work) -> Iterator[Job[list[Outcome]]]:
        return import_module(f"actstore.probes.methods.{self.module}").jobs(work)

    @property
    def apply(self) -> Any:
        return import_module(f"actstore.probes.methods.{'linear' if self.is_linear else self.module}").apply

    def check_takes(self, data: TaskData) -> None:
        task, labels = data.task.name, data.labels
        for what, given, taken in (
            ("labels of the kind", labels.kind, self.kinds),
            ("the shape", data.shape, self.shapes),
        ):
            if given not in taken:
                raise ActstoreError(f"{task} has {what} {given}, and {self.name} takes only: {', '.join(taken)}.")
        if self.most_classes and len(labels.names) > self.most_classes:
            raise ActstoreError(
                f"{task} has {len(labels.names):,} classes, and {self.name} takes up to {self.most_classes}. "
                "Keep fewer with --min-count or --where, or use ridge."
            )


def _chooses_alpha(settings: ProbeSettings) -> bool:
    return settings.alpha == "auto"


_SPANS, _SEQUENCES = ("word", "span", "pair"), ("word", "span", "text")
PROBES = {
    probe.name: probe
    for probe in [
        Probe("ridge", "ridge", "cupy", _chooses_alpha, is_linear=True, set_cutoff=0.5),
        Probe("logistic", "logistic", "cupy", _chooses_alpha, kinds=("class", "set"), is_linear=True),
        Probe("mean-diff", "mean_diff", "cupy", lambda _: False, kinds=("class",), is_linear=True),
        Probe("mlp", "mlp", "torch"),
        Probe("forest", "forest", None, kinds=("class",), most_classes=100, most_rows=50_000),
        Probe("mix", "mix", "torch", mixes_layers=True),
        Probe("bilstm", "bilstm", "torch", shapes=_SPANS, reads_subwords=True),
        Probe("bilstm-mix", "bilstm", "torch", shapes=_SPANS, reads_subwords=True, mixes_layers=True),
        Probe("attention", "attention", "torch", shapes=_SEQUENCES, reads_subwords=True),
        Probe("max", "highest", "torch", shapes=_SEQUENCES, reads_subwords=True),
    ]
}
