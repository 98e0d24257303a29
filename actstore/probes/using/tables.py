"""Scores a corpus with a saved probe: it picks the examples and the unit, and makes the table that `score` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import (
    GENERATED,
    REPLY_ID,
    TARGET_SPANS,
    TARGET_WORDS,
    TOKEN_IDS,
    Corpus,
    as_strings,
    repeated,
)
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.data.sample import Sample
from actstore.probes.data.text_parts import TextParts
from actstore.probes.fitting.evaluation.aggregating import aggregate_prediction
from actstore.probes.fitting.problem import ProbeOutput
from actstore.probes.records import ProbeRecord
from actstore.probes.settings import AGGREGATES
from actstore.query.reading.features import Subset
from actstore.query.selecting.segments import Tables
from actstore.query.selecting.units import UNITS, Columns, token_strings
from actstore.query.selecting.where import parse_where
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import available_tasks, find_task
from actstore.tasks.examples import Examples
from actstore.tasks.labels import spell_labels, with_type

# The token columns about chat messages, each with the value that it has for a word without a token.
_MESSAGE_COLUMNS: dict[str, Any] = {"role": "", "turn": -1, GENERATED: False}


@dataclass(frozen=True)
class Scoring:
    """How one call uses a saved probe: the probe's record, and the user's `--unit`, `--aggregate` and `--where`."""

    record: ProbeRecord
    asked_unit: str | None = None
    asked_aggregate: str | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        if (self.asked_unit or self.asked_aggregate) and self.record.shape not in ("word", "text"):
            raise ActstoreError(f"This probe scores {self.record.shape}s, so it takes no --unit or --aggregate.")
        require_choice("unit", self.asked_unit or "text", UNITS)
        require_choice("aggregate", self.asked_aggregate or "mean", AGGREGATES)
        if self.asked_aggregate and self.unit != "text":
            raise ActstoreError(f"--aggregate makes the scores of texts. Leave out --unit {self.unit}.")

    @property
    def unit(self) -> str:
        """Return what each row of the table is about. By default, that is the shape of the probe's own examples."""
        if self.asked_unit:
            return self.asked_unit
        return "text" if self.asked_aggregate else self.record.shape

    @property
    def aggregate(self) -> str | None:
        """Return how the scores of subwords or words combine into a text's score, or None if they are not combined."""
        if self.unit != "text":
            return None
        return self.asked_aggregate or self.record.aggregate

    @property
    def threshold(self) -> float | None:
        """Return the probe's threshold for scores of exactly this unit and aggregate, if one was calibrated."""
        if self.unit == self.record.shape and self.aggregate == self.record.aggregate:
            return self.record.threshold
        return self.record.thresholds.get(self.aggregate or self.unit)

    def examples_in(self, corpus: Corpus) -> Examples:
        """Return the examples to score: the corpus's own for the probe's task, its target spans, or every word or text.

        For `--unit subword`, they are the texts that the subwords are in. If the task labels texts, words take the
        label of their text.
        """
        task = self.record.task.removesuffix(":regression").removesuffix(":class")
        shape = "text" if self.unit == "subword" else self.unit
        labelled = find_task(corpus, task).build() if task in available_tasks(corpus) else None
        wants_every_word = shape == "word" and task in ("lemma", "inflection") and self.asked_unit
        if labelled and labelled.shape == shape and not wants_every_word:
            return labelled

        targets = corpus.spans.get(TARGET_WORDS if shape == "word" else TARGET_SPANS)
        if shape == "word" and targets is not None:
            words, _ = corpus.words_in(targets["text"], targets["start"], targets["end"])
            return Examples.of_words(corpus, words, repeated("", len(words)))
        if shape in ("word", "text"):
            examples = Examples.of_every(corpus, shape, "")
            if labelled and labelled.shape == "text":
                return replace(examples, labels=labelled.labels[examples.text])
            return examples
        if targets is None or ("start2" in targets) != (shape == "pair"):
            columns = "start and end" if shape == "span" else "start, end, start2 and end2"
            raise ActstoreError(
                f"This probe scores {shape}s. Give data with {task}, or a table with the columns {columns}."
            )
        return Examples.of_spans(corpus, targets.assign(label=repeated("", len(targets))))

    def table(
        self, tables: Tables, plan: ModelPlan, examples: Examples, predict: Callable[[Subset], ProbeOutput]
    ) -> pd.DataFrame:
        """Return a row for each example that passes the filters or, for `--unit subword`, for each of its subwords.

        Its columns describe the example, and then give the prediction and any label.
        `predict` runs the probe on stored rows. An example that has no token gets a row without a prediction.
        """
        record = self.record
        # A sample leaves out examples without a label. These are scored too, so their indices stand in for labels.
        numbered = replace(examples, labels=np.arange(len(examples)))
        sample = Sample.of(record.task, numbered, tables, plan, self._filter(tables, plan, examples))
        kept = examples.take(sample.examples.labels)
        rows = self._find_rows(sample, tables, plan)
        scored = np.flatnonzero(rows.has_rows)  # the table's rows that get a prediction
        if not len(scored):
            raise ActstoreError("Nothing in the data has a token that passes this probe's filter.")
        rows = rows.take(scored)

        if isinstance(rows, Subset):
            prediction = predict(rows)
            table = _describe_examples(kept, tables, plan)
        elif self.aggregate:
            prediction = self._aggregate_prediction(predict(rows.subset), rows.items.sizes, self.aggregate)
            table = _describe_examples(kept, tables, plan)
        else:
            prediction = predict(rows.subset)
            table = _describe_tokens(tables.corpus(), tables.table(plan, "tokens"), rows.items.members)
            kept = kept.take(scored[rows.items.owners])  # each subword's text
            scored = np.arange(len(rows.subset))

        predicted_names = spell_labels(record.kind, record.labels, prediction.predicted)
        table["predicted"] = pd.Series(np.asarray(predicted_names, object), index=scored)
        table["score"] = pd.Series(prediction.score, index=scored)
        if self.threshold is not None:
            table["flagged"] = pd.Series(prediction.score > self.threshold, index=scored, dtype="boolean")
        if kept.is_labelled.any():
            table["label"] = np.asarray(as_strings(kept.labels), object)
        if TOKEN_IDS in kept.corpus.spans:
            table[REPLY_ID] = np.asarray(kept.corpus.texts[REPLY_ID], object)[kept.text]
        self._explain_flags(table)
        return table

    def with_typed_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        """Give `predicted` and `label` the type that the training labels had, such as integers.

        If a label cannot be given that type, both stay text, so that they can still be compared.
        """
        label_type = "number" if self.record.kind == "number" else self.record.label_type
        if label_type is None:  # an earlier release did not record it
            label_type = "boolean" if set(self.record.labels) <= {"True", "False"} else "number"
            if with_type(pd.Series(self.record.labels), label_type) is None:
                return table
        if label_type == "text":
            return table
        columns = {name: with_type(table[name], label_type) for name in ("predicted", "label") if name in table}
        if any(column is None for column in columns.values()):
            return table
        return table.assign(**columns)

    def _find_rows(self, sample: Sample, tables: Tables, plan: ModelPlan) -> Subset | TextParts:
        """Return the stored rows to run the probe on: one pooled row for each example, or its subwords or words."""
        record = self.record
        if self.aggregate:
            fitted_unit = record.unit or ("word" if record.shape == "word" else "subword")
            return TextParts.of(sample, tables, plan, fitted_unit, record.pool[0])
        if self.unit == "subword":
            return TextParts.of(sample, tables, plan, "subword", record.pool[0])
        return sample.rows_in(tables, plan, record.pool)

    def _aggregate_prediction(self, parts: ProbeOutput, sizes: np.ndarray, how: str) -> ProbeOutput:
        """Combine the predictions for each text's `sizes` subwords or words, with the probe's own window and cutoff."""
        record = self.record
        cutoff = record.cutoffs.get(how, 0.0) if len(record.labels) == 2 else None
        return aggregate_prediction(parts, sizes, how, record.window, record.positive_index, cutoff)

    def _explain_flags(self, table: pd.DataFrame) -> None:
        """Tell the user why the table has no `flagged` column, or why that disagrees with `predicted`."""
        record = self.record
        if record.positive is None:
            return
        if self.threshold is None:
            notify(self._no_threshold_message())
            return
        n_differing = (table["flagged"] != (table["predicted"] == record.positive)).sum()
        if n_differing:
            notify(
                f"predicted and flagged differ in {n_differing:,} rows. predicted is the likelier label, while flagged "
                f"is a score above {self.threshold:.3g}, which was set to keep false positives at --fpr."
            )

    def _no_threshold_message(self) -> str:
        """Say that these scores have no threshold and, if probing again could give them one, with which flags."""
        if self.aggregate:
            scores = f"the {self.aggregate} of tokens' scores"
            unit = self.record.unit or "subword"
        else:
            scores = f"{self.unit}s"
            unit = self.unit
        message = f"No threshold was calibrated for {scores}, so nothing is flagged."
        if unit == self.record.shape:
            return f"{message} Probe with --fpr 0.01 to get one."
        if self.record.shape == "text":
            return f"{message} Probe with --unit {unit} --fpr 0.01 to get one."
        return message

    def _filter(self, tables: Tables, plan: ModelPlan, examples: Examples) -> str | None:
        """Combine `--where` with the filters that the probe was fitted with, into one expression.

        The probe's filters on examples give way to `--where`, and are dropped if the data lacks their columns. Its
        filters on tokens always apply.
        """
        tokens = tables.table(plan, "tokens")
        columns = Columns(tables.corpus(), tokens, "word", examples.columns)
        filters = [self.where]
        if self.where is None:
            for fitted in self.record.example_filters:
                try:
                    columns.levels(parse_where(fitted))  # raises an error if a column is missing
                except ActstoreError:
                    notify(
                        f"The probe was fitted only where {fitted}. "
                        "This data lacks those columns, so all of it is scored."
                    )
                else:
                    filters.append(fitted)
                    notify(f"Scoring only where {fitted}, as in training. --where '' scores everything.")
        where = parse_where(*filters, *self.record.token_filters)
        if not where:
            return None
        if GENERATED in where.names and GENERATED not in {*tokens, *tables.corpus().texts}:
            raise ActstoreError("This probe reads generated tokens. Give a store from `generate`, or token ids.")
        return str(where)


def _describe_examples(examples: Examples, tables: Tables, plan: ModelPlan) -> pd.DataFrame:
    """Return each example's text, offsets and form. A word also gets the message columns of its last token."""
    columns: dict[str, Any] = {"text": examples.text, **examples.offsets}
    columns["form"] = np.asarray(examples.forms(), object)
    if examples.shape == "word":
        tokens = tables.table(plan, "tokens")
        words = tables.table(plan, "words").iloc[examples.parts[0].words]
        has_token = (words["first_token"] < words["stop_token"]).to_numpy()
        last_token = words["stop_token"].to_numpy() - 1
        for name, blank in _MESSAGE_COLUMNS.items():
            if name in tokens:
                columns[name] = np.where(has_token, np.asarray(tokens[name])[last_token], blank)
    return pd.DataFrame(columns)


def _describe_tokens(corpus: Corpus, tokens: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Return the text, position, offsets, message columns and string of these rows of the token table."""
    names = ("text", "position", "start", "end", *_MESSAGE_COLUMNS)
    columns = {name: np.asarray(tokens[name])[rows] for name in names if name in tokens}
    return pd.DataFrame({**columns, "form": token_strings(corpus, tokens, rows)})
