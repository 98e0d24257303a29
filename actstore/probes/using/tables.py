"""Which examples of a corpus a saved probe scores, in what unit, and the table that this gives."""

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
from actstore.probes.fitting.evaluation.aggregating import of_texts
from actstore.probes.fitting.problem import Prediction
from actstore.probes.records import ProbeRecord
from actstore.probes.settings import AGGREGATES
from actstore.query.reading.features import Subset
from actstore.query.selecting.segments import Tables
from actstore.query.selecting.units import UNITS, Columns, token_strings
from actstore.query.selecting.where import parse_where
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import available_tasks, find_task
from actstore.tasks.examples import Examples
from actstore.tasks.labels import spell_labels

_OF_MESSAGES: dict[str, Any] = {"role": "", "turn": -1, GENERATED: False}  # with the value of a word without a token


@dataclass(frozen=True)
class Scoring:
    """`about` is the probe's record."""

    about: ProbeRecord
    asked_unit: str | None = None
    asked_aggregate: str | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        if (self.asked_unit or self.asked_aggregate) and self.about.shape not in ("word", "text"):
            raise ActstoreError(f"This probe scores {self.about.shape}s, so it takes no --unit or --aggregate.")
        require_choice("unit", self.asked_unit or "text", UNITS)
        require_choice("aggregate", self.asked_aggregate or "mean", AGGREGATES)
        if self.asked_aggregate and self.unit != "text":
            raise ActstoreError(f"--aggregate makes the scores of texts. Leave out --unit {self.unit}.")

    @property
    def unit(self) -> str:
        return self.asked_unit or ("text" if self.asked_aggregate else self.about.shape)

    @property
    def aggregate(self) -> str | None:
        return (self.asked_aggregate or self.about.aggregate) if self.unit == "text" else None

    @property
    def threshold(self) -> float | None:
        """Only one that was set on scores of this very kind."""
        if self.unit == self.about.shape and self.aggregate == self.about.aggregate:
            return self.about.threshold
        return self.about.thresholds.get(self.aggregate or self.unit)

    def examples_in(self, corpus: Corpus) -> Examples:
        """Subwords are found through their texts. Words take their text's label, where the task is about texts."""
        task = self.about.task.removesuffix(":regression").removesuffix(":class")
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
            every = Examples.of_every(corpus, shape, "")
            return (
                replace(every, labels=labelled.labels[every.text]) if labelled and labelled.shape == "text" else every
            )
        if targets is None or ("start2" in targets) != (shape == "pair"):
            columns = "start and end" if shape == "span" else "start, end, start2 and end2"
            raise ActstoreError(
                f"This probe scores {shape}s. Give data with {task}, or a table with the columns {columns}."
            )
        return Examples.of_spans(corpus, targets.assign(label=repeated("", len(targets))))

    def table(
        self, tables: Tables, plan: ModelPlan, examples: Examples, predict: Callable[[Subset], Prediction]
    ) -> pd.DataFrame:
        """A row per example that passes the filters, with no prediction where it has no token."""
        about = self.about
        # Examples without a label are scored too, so the labels travel as row numbers.
        numbered = replace(examples, labels=np.arange(len(examples)))
        sample = Sample.of(about.task, numbered, tables, plan, self._filter_for(tables, plan, examples))
        kept, rows = examples.take(sample.examples.labels), self._rows(sample, tables, plan)
        if not len(usable := np.flatnonzero(rows.has_rows)):
            raise ActstoreError("Nothing in the data has a token that passes this probe's filter.")
        rows = rows.take(usable)
        prediction = predict(rows if isinstance(rows, Subset) else rows.subset)
        if isinstance(rows, TextParts) and self.aggregate:
            prediction = self._of_texts(prediction, rows.items.sizes, self.aggregate)
        if isinstance(rows, TextParts) and not self.aggregate:
            kept, usable = kept.take(usable[rows.items.owners]), np.arange(len(rows.subset))
            table = _of_tokens(tables.corpus(), tables.table(plan, "tokens"), rows.items.members)
        else:
            table = _of_examples(kept, tables, plan)
        spelt = spell_labels(about.kind, about.labels, prediction.predicted)
        table["predicted"], table["score"] = (
            pd.Series(np.asarray(spelt, object), usable),
            pd.Series(prediction.score, usable),
        )
        if self.threshold is not None:
            table["flagged"] = pd.Series(prediction.score > self.threshold, usable, "boolean")
        if kept.is_labelled.any():
            table["label"] = np.asarray(as_strings(kept.labels), object)
        if TOKEN_IDS in kept.corpus.spans:
            table[REPLY_ID] = np.asarray(kept.corpus.texts[REPLY_ID], object)[kept.text]
        self._explain_flags(table)
        return table

    def _rows(self, sample: Sample, tables: Tables, plan: ModelPlan) -> Subset | TextParts:
        about = self.about
        if self.unit != "subword" and not self.aggregate:
            return sample.rows_in(tables, plan, about.pool)
        own = about.unit or ("word" if about.shape == "word" else "subword")
        return TextParts.of(sample, tables, plan, own if self.aggregate else "subword", about.pool[0])

    def _of_texts(self, parts: Prediction, sizes: np.ndarray, how: str) -> Prediction:
        about = self.about
        cutoff = about.cutoffs.get(how, 0.0) if len(about.labels) == 2 else None
        return of_texts(parts, sizes, how, about.window, about.positive_index, cutoff)

    def _explain_flags(self, table: pd.DataFrame) -> None:
        about = self.about
        if about.positive is None:
            return
        if self.threshold is None:
            scores = f"the {self.aggregate} of tokens' scores" if self.aggregate else f"{self.unit}s"
            unit = (about.unit or "subword") if self.aggregate else self.unit
            flags = "--fpr 0.01" if unit == about.shape else f"--unit {unit} --fpr 0.01"
            remedy = f"Probe with {flags} to get one." if unit == about.shape or about.shape == "text" else ""
            notify(f"No threshold was calibrated for {scores}, so nothing is flagged. {remedy}".strip())
        elif differing := (table["flagged"] != (table["predicted"] == about.positive)).sum():
            notify(
                f"predicted and flagged differ in {differing:,} rows. predicted is the likelier label, while flagged "
                f"is a score above {self.threshold:.3g}, which was set to keep false positives at --fpr."
            )

    def _filter_for(self, source: Tables, plan: ModelPlan, examples: Examples) -> str | None:
        """A filter that chose examples is dropped where the data lacks its columns. One that chose tokens is not."""
        columns = Columns(source.corpus(), source.table(plan, "tokens"), "word", examples.columns)
        kept = [self.where]
        for own in self.about.example_filters if self.where is None else ():
            try:
                columns.levels(parse_where(own))
                kept.append(own)
                notify(f"Scoring only where {own}, as in training. --where '' scores everything.")
            except ActstoreError:
                notify(f"The probe was fitted only where {own}. This data lacks those columns, so all of it is scored.")
        where = parse_where(*kept, *self.about.token_filters)
        if (
            where
            and GENERATED in where.names
            and GENERATED not in {*source.table(plan, "tokens"), *source.corpus().texts}
        ):
            raise ActstoreError("This probe reads generated tokens. Give a store from `generate`, or token ids.")
        return str(where) if where else None


def _of_examples(examples: Examples, tables: Tables, plan: ModelPlan) -> pd.DataFrame:
    columns: dict[str, Any] = {"text": examples.text, **examples.offsets}
    columns["form"] = np.asarray(examples.forms(), object)
    if examples.shape == "word":
        tokens, words = tables.table(plan, "tokens"), tables.table(plan, "words").iloc[examples.parts[0].words]
        has_token, last = (words["first_token"] < words["stop_token"]).to_numpy(), words["stop_token"].to_numpy() - 1
        for name, blank in _OF_MESSAGES.items():
            if name in tokens:
                columns[name] = np.where(has_token, np.asarray(tokens[name])[last], blank)
    return pd.DataFrame(columns)


def _of_tokens(corpus: Corpus, tokens: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    columns = {
        name: np.asarray(tokens[name])[rows]
        for name in ("text", "position", "start", "end", *_OF_MESSAGES)
        if name in tokens
    }
    return pd.DataFrame({**columns, "form": token_strings(corpus, tokens, rows)})
