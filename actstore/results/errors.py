"""Error analysis: which examples a probe gets wrong at which layers. It reads saved predictions, and refits nothing."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.notebooks import as_html
from actstore.query.searching.contexts import context_pieces, marked_context
from actstore.results.summary import best_row

# An error analysis is of one value in each of these columns. Only the model and the layer may vary.
ONE_OF_EACH = ("run", "task", "probe", "component", "head", "seed", "test")
OPEN_TAGS = ("ADJ", "ADV", "INTJ", "NOUN", "PROPN", "VERB")
CLOSED_TAGS = ("ADP", "AUX", "CCONJ", "CONJ", "DET", "NUM", "PART", "PRON", "SCONJ")
FATES = ("always right", "learned", "relearned", "lost", "never right")
# Each band's name, and the highest frequency in it.
_FREQUENCY_BANDS = {"1": 1, "2-3": 3, "4-10": 10, "11-100": 100, "over 100": np.inf}


class Errors:
    """The errors of one probe on one task, for every model and layer. Its methods return DataFrames.

    It uses the test examples that every model has a prediction for.
    """

    def __init__(
        self, scores: pd.DataFrame, predictions: pd.DataFrame, examples: pd.DataFrame, texts: Callable[[], pd.DataFrame]
    ) -> None:
        """Take the probe's rows of three tables, and a function that reads the `texts` table when it is needed."""
        if scores["accuracy"].isna().any() or scores["micro_f1"].notna().any():
            raise ActstoreError(f"Error analysis is for classes, and {scores['task'].iloc[0]} has numbers or sets.")
        if not len(predictions):
            raise ActstoreError("These predictions were not kept. For single heads, probe with --head-predictions.")
        self._best_layer = {model: best_row(curve)["layer"] for model, curve in scores.groupby("model")}
        self._read_texts = cache(texts)
        self._class_names = pd.Index(sorted({*examples["label"].unique(), *predictions["predicted"].cat.categories}))

        class_numbers = predictions["predicted"].cat.set_categories(self._class_names).cat.codes
        numbered = predictions.assign(code=class_numbers).astype({"model": str})
        table = numbered.pivot(index="example", columns=["model", "layer"], values="code").dropna().astype(np.int64)
        # For each model, the predicted class numbers, with a row for each example and a column for each layer.
        self._predicted = {model: table[model].sort_index(axis=1) for model in scores["model"].unique()}
        self._examples = examples.set_index("example").loc[table.index]
        self._truth = self._class_names.get_indexer(self._examples["label"])

    def _repr_html_(self) -> str:
        rows = []
        for model, is_correct in self._correct_by_model():
            layer = self._best_layer[model]
            n_wrong, n_right = np.bincount(is_correct[layer], minlength=2)
            rows.append((model, layer, n_wrong, n_right))
        tables = {
            "": pd.DataFrame(rows, columns=["model", "best layer", "wrong", "right"]),
            "The most frequent confusions": self.confusions().head(8),
        }
        return as_html("actstore errors", tables)

    def accuracy_by(self, column: str) -> pd.DataFrame:
        """Return each model's and layer's accuracy by `label`, `upos`, or the `frequency` of the form in the corpus."""
        groups = self._examples[require_choice("grouping", column, self.groupings)]
        if column == "frequency":
            groups = pd.cut(groups, [0, *_FREQUENCY_BANDS.values()], labels=list(_FREQUENCY_BANDS))
        tables = {}
        for model, is_correct in self._correct_by_model():
            for layer in is_correct:
                grouped = is_correct[layer].groupby(groups, observed=True)
                tables[model, layer] = grouped.agg(accuracy="mean", examples="size")
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    @property
    def groupings(self) -> list[str]:
        """List the columns that `accuracy_by` takes for this task."""
        columns = [name for name in ("label", "upos", "frequency") if name in self._examples]
        return [name for name in columns if self._examples[name].notna().all()]

    def f1(self, *, hard_only: bool = False) -> pd.DataFrame:
        """Return each class's F1 at each layer. `tag_class` says whether a part of speech is `open` or `closed`.

        With `hard_only`, count only the examples that some layer of some model gets wrong.
        """
        is_counted = self._is_hard() if hard_only else np.ones(len(self._truth), bool)
        truth = self._truth[is_counted]
        names = self._class_names
        n_true = np.bincount(truth, minlength=len(names))
        tag_class = np.select([names.isin(OPEN_TAGS), names.isin(CLOSED_TAGS)], ["open", "closed"], "")
        tables = {}
        for model, by_layer in self._predicted.items():
            for layer, predicted in by_layer[is_counted].items():
                n_correct = np.bincount(truth[truth == predicted], minlength=len(names))
                n_predicted = np.bincount(predicted, minlength=len(names))
                f1 = 2 * n_correct / np.maximum(n_true + n_predicted, 1)
                table = pd.DataFrame({"label": names, "f1": f1, "examples": n_true, "tag_class": tag_class})
                tables[model, layer] = table[n_true > 0].set_index("label")
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    def hard_examples(self) -> pd.DataFrame:
        """Return the examples that some layer of some model gets wrong."""
        return self._in_context(self._is_hard()).reset_index()

    def mistakes(self) -> pd.DataFrame:
        """Return every wrong prediction, with the text around its example."""
        mistakes = mistakes_without_contexts(self)
        contexts = self._in_context(self._is_hard())["context"]
        mistakes.insert(mistakes.columns.get_loc("predicted"), "context", contexts.loc[mistakes["example"]].array)
        return mistakes

    def confusions(self, layer: int | None = None) -> pd.DataFrame:
        """Count how often each label is mistaken for each other, in the layers `before` this one and those `after` it.

        The layer defaults to each model's median, which leaves as many layers on one side as on the other.
        """
        tables = {}
        for model, by_layer in self._predicted.items():
            middle = float(np.median(by_layer.columns)) if layer is None else layer
            predicted = by_layer.to_numpy()
            rows, columns = np.nonzero(predicted != self._truth[:, None])
            layers = by_layer.columns.to_numpy()[columns]
            mistakes = {
                "label": self._class_names[self._truth[rows]],
                "predicted": self._class_names[predicted[rows, columns]],
                "before": layers < middle,
                "after": layers > middle,
            }
            counts = pd.DataFrame(mistakes).groupby(["label", "predicted"]).sum()
            most_frequent_first = np.argsort(-counts.sum(axis=1).to_numpy(), kind="stable")
            tables[model, middle] = counts.iloc[most_frequent_first]
        return pd.concat(tables, names=["model", "layer"]).reset_index()

    def fates(self) -> pd.DataFrame:
        """Return what becomes of each example from the first layer to the last. `path` has a + for each right layer.

        `learned` is wrong and then right for good, `relearned` is right, wrong, and right at the end, and `lost` is
        right somewhere but wrong at the end.
        """
        examples = self._in_context(np.ones(len(self._truth), bool))
        tables = {}
        for model, table in self._correct_by_model():
            is_correct = table.to_numpy()
            ends_right = is_correct[:, -1]
            ever_turns_wrong = (is_correct[:, :-1] & ~is_correct[:, 1:]).any(axis=1)
            # A condition for each of `FATES` but the last. The first that holds decides.
            conditions = [is_correct.all(axis=1), ends_right & ~ever_turns_wrong, ends_right, is_correct.any(axis=1)]
            fates = np.select(conditions, FATES[:-1], FATES[-1])
            paths = ["".join(signs) for signs in np.where(is_correct, "+", "-")]
            tables[model] = examples.assign(fate=fates, path=paths)
        return pd.concat(tables, names=["model"]).reset_index()

    def shared(self) -> pd.DataFrame:
        """Count how the errors of every two models overlap, with each model at its best layer."""
        at_best = {model: by_layer[self._best_layer[model]].to_numpy() for model, by_layer in self._predicted.items()}
        rows = []
        for model, other_model in combinations(at_best, 2):
            is_wrong = at_best[model] != self._truth
            other_is_wrong = at_best[other_model] != self._truth
            both = np.count_nonzero(is_wrong & other_is_wrong)
            same_mistake = np.count_nonzero(is_wrong & (at_best[model] == at_best[other_model]))
            only_model = np.count_nonzero(is_wrong & ~other_is_wrong)
            only_other = np.count_nonzero(~is_wrong & other_is_wrong)
            both_by_chance = is_wrong.sum() * other_is_wrong.mean()
            rows.append([model, other_model, both, same_mistake, only_model, only_other, both_by_chance])
        columns = ["model", "other_model", "both", "same_mistake", "only_model", "only_other", "both_by_chance"]
        return pd.DataFrame(rows, columns=columns)

    def _correct_by_model(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield each model, with an `(examples, layers)` table that is true where its prediction is right."""
        for model, by_layer in self._predicted.items():
            yield model, by_layer.eq(self._truth, axis=0)

    def _is_hard(self) -> np.ndarray:
        """Mark the examples that some layer of some model gets wrong."""
        return np.any([~is_correct.all(axis=1) for _, is_correct in self._correct_by_model()], axis=0)

    def _in_context(self, mask: np.ndarray) -> pd.DataFrame:
        """Return the masked examples' `text`, `label` and `context`, which shows the example in brackets."""
        examples = self._examples[mask]
        contexts = [marked_context(string, offsets) for string, offsets in self._strings_and_offsets(examples)]
        return examples[["text", "label"]].assign(context=contexts)

    def _strings_and_offsets(self, examples: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
        """Pair each example's whole text with the character offsets of its two spans, which are NaN if absent."""
        strings = examples[["corpus_identity", "text"]].merge(self._read_texts(), how="left")["string"]
        offsets = examples.reindex(columns=["start", "end", "start2", "end2"]).to_numpy(float)
        return zip(strings, offsets, strict=True)


def mistakes_without_contexts(errors: Errors) -> pd.DataFrame:
    """Return the table of `Errors.mistakes` without its `context` column, which takes most of the time."""
    examples = errors._examples[["text", "label"]]
    tables = {}
    for model, by_layer in errors._predicted.items():
        for layer, predicted in by_layer.items():
            wrong = predicted[predicted != errors._truth]
            tables[model, layer] = examples.loc[wrong.index].assign(predicted=errors._class_names[wrong])
    return pd.concat(tables, names=["model", "layer"]).reset_index()


def with_contexts(errors: Errors, mistakes: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `context` and `pieces` to some rows from `mistakes_without_contexts`.

    `pieces` is the context cut at the example's edges, so that a page can highlight it even in a text with brackets.
    """
    located = list(errors._strings_and_offsets(errors._examples.loc[mistakes["example"]]))
    return mistakes.assign(
        context=[marked_context(string, offsets) for string, offsets in located],
        pieces=[context_pieces(string, offsets) for string, offsets in located],
    )
