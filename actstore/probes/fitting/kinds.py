"""Lists the kinds of probe, and the tasks that each accepts. A new probe needs a module in `methods` and a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actstore.messages import ActstoreError, require_choice
from actstore.options import listed, parse_names
from actstore.probes.data.design import TaskData
from actstore.probes.settings import ProbeSettings
from actstore.tasks.examples import SHAPES

_MAX_MDL_CLASSES = 1000


@dataclass(frozen=True)
class Probe:
    """A kind of probe, as planning needs to know it before its code is imported."""

    name: str
    module: str  # its module in `methods`, which is imported only when used, since some need PyTorch
    library: str | None  # the library through which it can use a GPU
    chooses: Callable[[ProbeSettings], bool] = lambda _: True  # whether it tunes anything on validation rows
    kinds: tuple[str, ...] = ("class", "set", "number")  # the kinds of label that it accepts
    shapes: tuple[str, ...] = SHAPES  # the shapes of example that it accepts
    is_linear: bool = False
    mixes_layers: bool = False  # whether its result at a layer also reads all lower layers
    reads_subwords: bool = False  # whether it reads each subword's vector, and not one pooled vector
    set_cutoff: float = 0.0  # for set labels, the score from which a property is predicted
    most_classes: int | None = None
    most_rows: int | None = None  # with more training rows than this, it trains on a sample
    estimator: Any = None  # the unfitted scikit-learn estimator, if it is one
    identity: tuple[str, ...] = ()  # for an estimator, a hash of its parameters and scikit-learn's version

    def check_accepts(self, data: TaskData, settings: ProbeSettings) -> None:
        """Raise an error unless this probe can be fitted to this task with these settings."""
        task = data.task.name
        labels = data.labels
        for what, given, accepted in (
            ("labels of the kind", labels.kind, self.kinds),
            ("the shape", data.shape, self.shapes),
        ):
            if given not in accepted:
                raise ActstoreError(f"{task} has {what} {given}, and {self.name} takes only: {', '.join(accepted)}.")
        is_built_in = not self.identity
        supports_mdl = is_built_in and labels.kind == "class" and len(labels.names) <= _MAX_MDL_CLASSES
        if settings.mdl and not supports_mdl:
            raise ActstoreError(
                f"--mdl is for built-in probes and up to {_MAX_MDL_CLASSES:,} classes, not {self.name} on {task}."
            )
        if self.most_classes and len(labels.names) > self.most_classes:
            raise ActstoreError(
                f"{task} has {len(labels.names):,} classes, and {self.name} takes up to {self.most_classes}. "
                "Keep fewer with --min-count or --where, or use ridge."
            )


def _chooses_alpha(settings: ProbeSettings) -> bool:
    return settings.alpha == "auto"


_SPANS = ("word", "span", "pair")
_SEQUENCES = ("word", "span", "text")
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
    """Return the distinct probes that `given` asks for: names, a scikit-learn estimator, or a list of either."""
    items = [given] if hasattr(given, "fit") else listed("probes", given)
    by_name: dict[str, Probe] = {}
    for item in items:
        if isinstance(item, str):
            probes = [PROBES[require_choice("probe", name, PROBES)] for name in parse_names(item)]
        else:
            probes = [_probe_from_estimator(item)]
        for probe in probes:
            first_with_name = by_name.setdefault(probe.name, probe)
            if first_with_name.identity != probe.identity:
                raise ActstoreError(f"Two different estimators are both spelt {probe.name}. Fit them into two folders.")
    return list(by_name.values())


def _probe_from_estimator(estimator: Any) -> Probe:
    """Wrap a scikit-learn classifier or regressor as a probe that is named by its `repr`, such as `SVC(C=2)`."""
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
    return Probe(
        name,
        module="estimators",
        library=None,
        chooses=lambda _: False,
        kinds=("class",) if is_classifier(estimator) else ("number",),
        estimator=estimator,
        identity=(tokenize(estimator), sklearn.__version__),
    )
