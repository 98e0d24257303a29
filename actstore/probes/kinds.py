"""The probes. Adding one is a row here and a module with `jobs(work)`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module

from actstore.compute.jobs import Job
from actstore.messages import ActstoreError
from actstore.probes.design import TaskData
from actstore.probes.problem import Outcome, Work
from actstore.probes.settings import ProbeSettings
from actstore.tasks.examples import SHAPES


@dataclass(frozen=True)
class Probe:
    name: str
    module: str  # imported only when used, since some need torch
    chooses: Callable[[ProbeSettings], bool]  # whether it needs validation rows
    kinds: tuple[str, ...] = ("class", "set", "number")
    shapes: tuple[str, ...] = SHAPES
    library: str | None = "cupy"  # what it uses a GPU through

    def jobs(self, work: Work) -> Iterator[Job[list[Outcome]]]:
        return import_module(f"actstore.probes.{self.module}").jobs(work)

    def check_takes(self, data: TaskData) -> None:
        for what, own, taken in (
            ("labels of the kind", data.labels.kind, self.kinds),
            ("the shape", data.shape, self.shapes),
        ):
            if own not in taken:
                raise ActstoreError(
                    f"{data.task.name} has {what} {own}, and the {self.name} probe takes only: {', '.join(taken)}."
                )


def _chooses_alpha(settings: ProbeSettings) -> bool:
    return settings.alpha == "auto"


PROBES = {probe.name: probe for probe in [Probe("ridge", "ridge", _chooses_alpha)]}
