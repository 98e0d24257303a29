"""Error analysis from saved predictions, with no refitting."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.notebooks import as_html
from actstore.query.searching.contexts import context_pieces, marked_context
from actstore.results.summary import best_row

ONE_OF_EACH = ("run", "task", "probe", "component", "head", "seed", "test")
OPEN_TAGS = ("ADJ", "ADV", "INTJ", "NOUN", "PROPN", "VERB")
CLOSED_TAGS = ("ADP", "AUX", "CCONJ", "CONJ", "DET", "NUM", "PART", "PRON", "SCONJ")
FATES = ("always right", "learned", "relearned", "lost", "never right")
_FREQUENCY_BANDS = {"1": 1, "2-3": 3, "4-10": 10, "11-100": 100, "over 100": np.inf}


class Errors:
    """One task and probe, on the test examples that every model has a prediction for. Methods give DataFrames."""

    def __init__(
        self, scores: pd.DataFrame, predictions: pd.DataFrame, examples: pd.DataFrame, texts: Callable[[], pd.DataFrame]
    ) -> None:
        if scores["accuracy"].isna().any() or scores["micro_f1"].notna().any():
            raise ActstoreError(f"Error analysis is for classes, and {scores['task'].iloc[0]} has numbers or sets.")
        if not len(predictions):
            raise ActstoreError("These predictions were not kept. For single heads, probe with --head-predictions.")
        self._best_layer = {model: best_row(curve)["layer"] for model, curve in scores.groupby("model")}
        self._texts = cache(texts)
        self._names = pd.Index(sorted({*examples["label"].unique(), *predictions["predicted"].cat.categories}))
        codes = predictions.assign(code=predictions["predicted"].cat.set_categories(self._names).cat.codes)
        table = (
            codes.astype({"model": str})
            .pivot(index="example", columns=["model", "layer"], values="code")
            .dropna()
            .astype(np.int64)
        )
        self._predicted = {model: table[model].sort_index(axis=1) for model in scores["model"].unique()}
        self._examples = examples.set_index("example").loc[table.index]
        self._truth = self._names.get_indexer(self._examples["label"])

    def _repr_html_(self) -> str:
        at_best = [
            (model, self._best_layer[model], *np.bincount(right[self._best_layer[model]], minlength=2))
            for model, right in self._right()
        ]
        tables = {"": pd.DataFrame(at_best, columns=["model", "best layer", "wrong", "right"])}
        return as_html("actstore errors", tables | {"The most frequent confusions": self.confusions().head(8)})

    def accuracy_by(self, column: str) -> pd.DataFrame:
        """For each model and layer, by `label`, `upos`, or the `frequency` of the example's form in the corpus."""
        groups = self._examples[require_choice("grouping", column, self.groupings)]
        if column == "frequency":
            groups = pd.cut(groups, [0, *_FREQUENCY_BANDS.values()], labels=list(_FREQUENCY_BANDS))
        tables = {
            (model, layer): right[layer].groupby(groups, observed=True).agg(accuracy="mean", examples="size")
            for model, right in self._right()
            for layer in right
        }
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    @property
    def groupings(self) -> list[str]:
        return [
            name
            for name in ("label", "upos", "frequency")
            if name in self._examples and self._examples[name].notna().all()
        ]

    def f1(self, *, hard_only: bool = False) -> pd.DataFrame:
        """Each class's F1 at each layer. `tag_class` says whether a part of speech is `open` or `closed`."""
        rows = self._is_hard() if hard_only else np.ones(len(self._truth), bool)
        truth, size = self._truth[rows], len(self._names)
        examples, tables = np.bincount(truth, minlength=size), {}
        tag_class = np.select([self._names.isin(OPEN_TAGS), self._names.isin(CLOSED_TAGS)], ["open", "closed"], "")
        for model, predicted in self._predicted.items():
            for layer, guessed in predicted[rows].items():
                hits, guesses = (
                    np.bincount(truth[truth == guessed], minlength=size),
                    np.bincount(guessed, minlength=size),
                )
                columns = {
                    "label": self._names,
                    "f1": 2 * hits / np.maximum(examples + guesses, 1),
                    "examples": examples,
                    "tag_class": tag_class,
                }
                tables[model, layer] = pd.DataFrame(columns)[examples > 0].set_index("label")
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    def hard_examples(self) -> pd.DataFrame:
        """The examples that some layer of some model gets wrong."""
        return self._in_context(self._is_hard()).reset_index()

    def mistakes(self) -> pd.DataFrame:
        """Every wrong prediction, in context."""
        wrong, contexts = mistakes_without_contexts(self), self._in_context(self._is_hard())["context"]
        wrong.insert(wrong.columns.get_loc("predicted"), "context", contexts.loc[wrong["example"]].array)
        return wrong

    def confusions(self, layer: int | None = None) -> pd.DataFrame:
        """Each mistake's count summed over the layers `before` this one, and over those `after` it.

        The layer defaults to each model's median, which leaves as many layers on one side as on the other.
        """
        tables = {}
        for model, predicted in self._predicted.items():
            middle = float(np.median(predicted.columns)) if layer is None else layer
            examples, columns = np.nonzero(predicted.to_numpy() != self._truth[:, None])
            layers = predicted.columns.to_numpy()[columns]
            names = {
                "label": self._names[self._truth[examples]],
                "predicted": self._names[predicted.to_numpy()[examples, columns]],
            }
            sides = {"before": layers < middle, "after": layers > middle}
            counts = pd.DataFrame(names | sides).groupby(["label", "predicted"]).sum()
            tables[model, middle] = counts.iloc[np.argsort(-counts.sum(axis=1).to_numpy(), kind="stable")]
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    def fates(self) -> pd.DataFrame:
        """What becomes of each example from the first layer to the last. `path` has a + for each right layer.

        `learned` is wrong and then right for good, `relearned` is right, wrong, and right at the end, and `lost` is
        right somewhere but wrong at the end.
        """
        described, tables = self._in_context(np.ones(len(self._truth), bool)), {}
        for model, table in self._right():
            right = table.to_numpy()
            slips = (right[:, :-1] & ~right[:, 1:]).any(axis=1)
            fate = np.select(
                [right.all(axis=1), right[:, -1] & ~slips, right[:, -1], right.any(axis=1)], FATES[:-1], FATES[-1]
            )
            tables[model] = described.assign(fate=fate, path=["".join(row) for row in np.where(right, "+", "-")])
        return pd.concat(tables, names=["model"]).reset_index()

    def shared(self) -> pd.DataFrame:
        """How the errors of every two models overlap, each at its best layer."""
        at_best = {model: by_layer[self._best_layer[model]].to_numpy() for model, by_layer in self._predicted.items()}
        rows = []
        for (model, one), (other_model, other) in combinations(at_best.items(), 2):
            wrong, other_wrong = one != self._truth, other != self._truth
            counts = wrong & other_wrong, wrong & (one == other), wrong & ~other_wrong, ~wrong & other_wrong
            rows.append([model, other_model, *map(np.count_nonzero, counts), wrong.sum() * other_wrong.mean()])
        return pd.DataFrame(
            rows, columns=["model", "other_model", "both", "same_mistake", "only_model", "only_other", "both_by_chance"]
        )

    def _right(self) -> Iterator[tuple[str, pd.DataFrame]]:
        return ((model, predicted.eq(self._truth, axis=0)) for model, predicted in self._predicted.items())

    def _is_hard(self) -> np.ndarray:
        return np.any([~right.all(axis=1) for _, right in self._right()], axis=0)

    def _in_context(self, rows: np.ndarray) -> pd.DataFrame:
        examples = self._examples[rows]
        return examples[["text", "label"]].assign(context=[marked_context(*place) for place in self._places(examples)])

    def _places(self, examples: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
        strings = examples[["corpus_identity", "text"]].merge(self._texts(), how="left")["string"]
        return zip(strings, examples.reindex(columns=["start", "end", "start2", "end2"]).to_numpy(float), strict=True)


def mistakes_without_contexts(errors: Errors) -> pd.DataFrame:
    """Without their contexts, which take most of the time."""
    described, tables = errors._examples[["text", "label"]], {}
    for model, predicted in errors._predicted.items():
        for layer, guessed in predicted.items():
            wrong = guessed[guessed != errors._truth]
            tables[model, layer] = described.loc[wrong.index].assign(predicted=errors._names[wrong])
    return pd.concat(tables, names=["model", "layer"]).reset_index()


def with_contexts(errors: Errors, mistakes: pd.DataFrame) -> pd.DataFrame:
    """Also as `context_pieces` for a page to mark, whatever brackets their texts have."""
    places = list(errors._places(errors._examples.loc[mistakes["example"]]))
    return mistakes.assign(
        context=[marked_context(*place) for place in places], pieces=[context_pieces(*place) for place in places]
    )
