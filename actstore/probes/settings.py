"""Declares the settings of probes and analyses. Each field is a keyword argument, a flag and a key in a study."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from actstore.compute.placement import Placement
from actstore.groups import POOLS
from actstore.messages import ActstoreError, require_choice
from actstore.options import Names, Numbers, parse_names, parse_numbers
from actstore.points import DEFAULT_COMPONENT, layer_and_heads
from actstore.query.selecting.where import parse_where
from actstore.results.measures import TITLES
from actstore.settings import setting

MAX_SEEDS = 100
_BOUNDS: dict[str, tuple[float, float]] = {
    "min_count": (1, 10**9),
    "epochs": (1, 10**9),
    "max_steps": (1, 10**9),
    "batch_size": (1, 10**9),
    "patience": (1, 10**9),
    "window": (1, 10**9),
    "folds": (2, 100),
    "hidden": (1, 16384),
    "learning_rate": (1e-9, 10),
    "weight_decay": (0, 100),
}
DEFAULT_FPR = 0.01
DEFAULT_WINDOW = 16
AGGREGATES = ("mean", "max", "window")
BASELINES = ("ngrams", "length")
# These choose which results to compute, or where, and change none of them.
_NOT_IN_RUN = {
    "model",
    "component",
    "layers",
    "heads",
    "seeds",
    "task",
    "tasks",
    "probes",
    "baselines",
    *Placement.names(),
}
# These do define a run, but may be stores, so `Stores.spelt_out` describes them.
_SPELT_OUT_BY_STORES = {"test", "calibrate"}


@dataclass(frozen=True, kw_only=True)
class Selection(Placement):
    """The settings that choose which activations to analyse. Every analysis takes them, as keywords or as flags."""

    model: Names | None = setting(
        None, "The labels of the stored models to analyse. Default: all.", "LABEL", repeatable=True
    )
    component: Names = setting(DEFAULT_COMPONENT, "One or more stored components, such as `resid`.", "NAME")
    layers: Numbers | None = setting(
        None, "Layer numbers and inclusive ranges; -1 is the last. Default: all that are stored.", "0,4-8"
    )
    heads: Numbers | None = setting(
        None,
        "For `attn`: head numbers, or names such as `9.9`, taken side by side; their `mean`; or `each` in turn.",
        "0,3|mean|each",
    )
    where: str | None = setting(None, "Keep only what passes this filter, such as `upos == 'VERB'`.", "EXPR")
    pool: str | None = setting(
        None,
        "How to combine an example's token vectors. Default: `last` for words and texts, `mean` for spans, "
        "and `sum` for `logprob`.",
        "last|first|mean|max|sum",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("pool", self.pool or "last", POOLS)
        where = parse_where(self.where)
        object.__setattr__(self, "where", str(where) if where else None)
        layers, heads = layer_and_heads(self.layers, self.heads)
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "heads", heads)

    def spelt_out(self, *, defaults: bool) -> dict[str, Any]:
        """Return the settings that define a run. Unless `defaults`, leave out those that have their default value.

        A run's hash leaves defaults out, so that a new setting does not rename the runs from before it.
        """
        settings = {}
        for declared in fields(self):
            if declared.name in _NOT_IN_RUN or declared.name in _SPELT_OUT_BY_STORES:
                continue
            value = getattr(self, declared.name)
            if defaults or value != declared.default:
                settings[declared.name] = value
        return settings

    def for_workers(self) -> Self:
        """Return a copy without the settings that cannot be sent to a Dask worker."""
        return replace(self, scheduler=None)


@dataclass(frozen=True, kw_only=True)
class RowSelection(Selection):
    """The settings of an analysis that needs no labels, such as PCA."""

    task: str | None = setting(
        None, "Use this task's examples. Default: every word, or every text where only texts were stored.", "NAME"
    )


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(Selection):
    """The keyword arguments of `fit_probes`. Each is also a flag of `actstore probe`."""

    alpha: float | str = setting(
        "auto", "The L2 penalty of `ridge` and `logistic`. `auto` chooses it on validation rows.", "auto|NUMBER"
    )
    choose_by: str | None = setting(
        None,
        "The validation metric that chooses penalties, when to stop and the best layer: "
        f"{', '.join(f'`{name}`' for name in TITLES)}. Default: one that suits the labels.",
        "METRIC",
    )
    intercept: bool = setting(True, "Whether `ridge` has an intercept.", flag="--intercept/--no-intercept")
    control: str = setting(
        "type",
        "The control task: a random label per word `type`, the labels in a random order (`shuffle`), or `none`.",
        "type|shuffle|none",
    )
    baselines: Names = setting(
        (), "Also score these baselines, which see only the text.", "ngrams,length", repeatable=True
    )
    mdl: bool = setting(False, "Also report the labels' minimum description length, and its compression.")
    min_count: int = setting(1, "Keep examples whose form and label each occur this often.", "N")
    split_by: str | None = setting(
        None,
        "Use the data's `given` splits, or draw them by `text` or `example`. Default: given if any, otherwise by text.",
        "given|text|example",
    )
    group_by: str | None = setting(
        None, "A column whose groups stay together in splits, folds, intervals and tests.", "COLUMN"
    )
    folds: int | None = setting(None, "Cross-validate over all examples in this many folds.", "K")
    seeds: Numbers = setting(0, "Each seed draws its own splits, control labels and initial weights.", "0-4")
    test: Any = setting((), "Further splits, or stores of the same model, to test on.", "SPLIT|STORE", repeatable=True)
    calibrate: Any = setting(
        None, "A split or store whose negative examples set the threshold. Default: the validation rows.", "SPLIT|STORE"
    )
    positive: str | None = setting(
        None, "The positive class, for AUROC and recall. Default: of two classes, the later in sort order.", "LABEL"
    )
    fpr: float | None = setting(None, "The false positive rate that the threshold allows. Default: 0.01.", "SHARE")
    unit: str | None = setting(
        None, "For labels of texts: train on each `subword` or `word`, with its text's label.", "subword|word"
    )
    aggregate: str | None = setting(
        None,
        "How to combine token scores into one score for the text: their `mean` (the default), their `max`, or their "
        "highest mean over a `window`.",
        "mean|max|window",
    )
    window: int | None = setting(
        None, f"The length of that window, in subwords or words. Default: {DEFAULT_WINDOW}.", "N"
    )
    save_probes: str = setting(
        "auto", "Which fitted probes to save. `auto` saves those with up to two million weights.", "auto|all|none"
    )
    head_predictions: bool = setting(False, "With a result for `each` head, keep their predictions and probes too.")
    paper: bool = setting(
        False, "Train `mlp`, `mix` and the BiLSTMs with their papers' settings. Those below override either set."
    )
    hidden: int | None = setting(None, "The number of hidden units.", "N")
    epochs: int | None = setting(None, "The maximum number of passes over the training rows.", "N")
    max_steps: int | None = setting(None, "The maximum number of batches that a trained probe sees.", "N")
    batch_size: int | None = setting(None, "Rows per batch.", "N")
    learning_rate: float | None = setting(None, "Adam's learning rate.", "RATE")
    weight_decay: float | None = setting(None, "Adam's weight decay.", "RATE")
    patience: int | None = setting(None, "Stop after this many validation checks without improvement.", "N")
    standardise: bool | None = setting(
        None,
        "Give each input of a trained probe a mean of 0 and a variance of 1.",
        flag="--standardise/--no-standardise",
    )

    def __post_init__(self) -> None:
        """Check the settings, and bring each to one spelling so that equal settings name the same run."""
        super().__post_init__()
        if not isinstance(self.group_by, str | None):
            raise ActstoreError("group_by takes one column. To group by several, make a column that joins them.")
        require_choice("control", self.control, ("type", "shuffle", "none"))
        require_choice("way to split", self.split_by or "given", ("given", "text", "example"))
        require_choice("--save-probes value", self.save_probes, ("auto", "all", "none"))
        require_choice("aggregate", self.aggregate or "mean", AGGREGATES)
        require_choice("unit", self.unit or "text", ("subword", "word", "text"))
        if not self.unit or self.unit == "text":
            object.__setattr__(self, "unit", None)
        if (self.aggregate or self.window) and not self.unit:
            raise ActstoreError("--aggregate and --window are about the scores of tokens: add --unit subword.")
        if self.pool and self.unit == "subword":
            raise ActstoreError("--unit subword pools nothing. --aggregate says how to combine token scores.")
        if self.choose_by is not None:
            name = self.choose_by.lower().replace("-", "_")
            object.__setattr__(self, "choose_by", require_choice("--choose-by value", name, TITLES))
        for name in parse_names(self.baselines):
            require_choice("baseline", name, BASELINES)
        if self.mdl and self.unit:
            raise ActstoreError("--mdl codes one label for each row, so it does not go with --unit.")
        object.__setattr__(self, "alpha", _parse_alpha(self.alpha))
        object.__setattr__(self, "positive", None if self.positive is None else str(self.positive))
        for name, (least, most) in _BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise ActstoreError(f"--{name.replace('_', '-')} must be from {least:,} to {most:,}, not {value}.")
        if len(self.seed_list) > MAX_SEEDS or min(self.seed_list) < 0:
            raise ActstoreError(f"--seeds takes up to {MAX_SEEDS} numbers from 0, such as 0-4.")
        if self.fpr is not None and not 0 <= self.fpr < 1:
            raise ActstoreError(f"--fpr is a share from 0 to below 1, such as 0.01, not {self.fpr}.")
        if self.folds and (self.tests or self.calibrate is not None or self.split_by == "given"):
            raise ActstoreError("--folds draws its own test sets: leave out --test, --calibrate and --split-by given.")
        if self.group_by and self.split_by == "example":
            raise ActstoreError("--split-by example would part the groups of --group-by. Leave one of them out.")

    @property
    def seed_list(self) -> list[int]:
        """Return `seeds` as a list of numbers."""
        return parse_numbers("seeds", self.seeds)

    @property
    def tests(self) -> list[Any]:
        """Return `test` as a list, whether it was given as one split or store, as several, or as None."""
        if isinstance(self.test, Sequence) and not isinstance(self.test, str | os.PathLike):
            return list(self.test)
        return [] if self.test is None else [self.test]

    @property
    def wants_threshold(self) -> bool:
        """Tell whether the user asked for a threshold, by giving `positive` or `fpr`."""
        return self.positive is not None or self.fpr is not None

    def for_workers(self) -> Self:
        """Return a copy without the settings that cannot be sent to a Dask worker."""
        return replace(self, scheduler=None, test=(), calibrate=None)


def _parse_alpha(alpha: float | str) -> float | str:
    """Return `auto` or a positive, finite number, and raise an error for anything else."""
    if alpha == "auto":
        return alpha
    try:
        if 0 < float(alpha) < math.inf:
            return float(alpha)
    except ValueError:
        pass
    raise ActstoreError(f"--alpha must be auto or a number above 0, such as 0.01, not {alpha!r}.")
