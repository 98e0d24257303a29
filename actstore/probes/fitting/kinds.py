"""The probes. Adding one is a module in `methods` and a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actstore.messages import ActstoreError, require_choice
from actstore.options import listed, parse_names
from actstore.probes.data.design import TaskData
from actstore.probes.settings import ProbeSettings
from actstore.tasks.examples import SHAPES

_MOST_CLASSES_CODED = 1000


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
    estimator: Any = None  # scikit-learn's, unfitted
    identity: tuple[str, ...] = ()  # what its results depend on that its name does not say

    def check_takes(self, data: TaskData, settings: ProbeSettings) -> None:
        task, labels = data.task.name, data.labels
        for what, given, taken in (
            ("labels of the kind", labels.kind, self.kinds),
            ("the shape", data.shape, self.shapes),
        ):
            if given not in taken:
                raise ActstoreError(f"{task} has {what} {given}, and {self.name} takes only: {', '.join(taken)}.")
        if settings.mdl and (labels.kind != "class" or len(labels.names) > _MOST_CLASSES_CODED or self.identity):
            raise ActstoreError(
                f"--mdl is for built-in probes and up to {_MOST_CLASSES_CODED:,} classes, not {self.name} on {task}."
            )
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
        Probe("sparse", "sparse", "cupy", kinds=("class",), is_linear=True, most_classes=100),
        Probe("mlp", "mlp", "torch"),
        Probe("forest", "forest", None, kinds=("class",), most_classes=100, most_rows=50_000),
        Probe("mix", "mix", "torch", mixes_layers=True),
        Probe("bilstm", "bilstm", "torch", shapes=_SPANS, reads_subwords=True),
        Probe("bilstm-mix", "bilstm", "torch", shapes=_SPANS, reads_subwords=True, mixes_layers=True),
        Probe("attention", "attention", "torch", shapes=_SEQUENCES, reads_subwords=True),
        Probe("max", "highest", "torch", shapes=_SEQUENCES, reads_subwords=True),
    ]
}


def probes_of(given: Any) -> list[Probe]:
    """From names, scikit-learn estimators, or a list of both."""
    one_by_one = [given] if hasattr(given, "fit") else listed("probes", given)
    probes: dict[str, Probe] = {}
    for one in one_by_one:
        named = (
            [PROBES[require_choice("probe", name, PROBES)] for name in parse_names(one)]
            if isinstance(one, str)
            else [_of_estimator(one)]
        )
        for probe in named:
            if probes.setdefault(probe.name, probe).identity != probe.identity:
                raise ActstoreError(f"Two different estimators are both spelt {probe.name}. Fit them into two folders.")
    return list(probes.values())


def _of_estimator(estimator: Any) -> Probe:
    import sklearn
    from dask.tokenize import tokenize
    from sklearn.base import clone, is_classifier, is_regressor

    is_estimator = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    if not is_estimator or not (is_classifier(estimator) or is_regressor(estimator)):
        raise ActstoreError(
            f"A probe is a name, or a scikit-learn classifier or regressor such as SVC(), not {estimator!r}."
        )
    estimator = clone(estimator)
    with sklearn.config_context(print_changed_only=True):
        name = " ".join(repr(estimator).split()).removesuffix("()")
    kinds = ("class",) if is_classifier(estimator) else ("number",)
    identity = tokenize(estimator), sklearn.__version__
    return Probe(name, "estimators", None, lambda _: False, kinds, estimator=estimator, identity=identity)
