"""Chooses the tokens that a lens is measured on, and those that its ridge maps are fitted on."""

from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from actstore.corpus.tables import digest_of
from actstore.messages import ActstoreError
from actstore.probes.data.design import Design, TaskData, grouping_column
from actstore.probes.data.reading import read_sample
from actstore.probes.data.stores import Stores
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.batching import choose_rows
from actstore.query.selecting.segments import SegmentTables, outline_of
from actstore.query.selecting.selection import UnitChoice
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import Definition, Task
from actstore.tasks.labels import Labels


@dataclass(frozen=True)
class Tokens:
    """Some stored tokens, in the store's order. Each array has an entry for each of them."""

    rows: np.ndarray
    texts: np.ndarray  # their numbers in the store
    groups: np.ndarray  # what intervals resample: their texts, or else the groups that splits keep whole
    positions: np.ndarray
    ids: np.ndarray
    next_ids: np.ndarray  # -1 for the last token of a text

    @classmethod
    def of(cls, source: StoreSource, plan: ModelPlan, where: str | None) -> "Tokens":
        """Read the tokens that pass a filter. Where words or texts were stored, each gives the token that it holds."""
        choice = choose_rows(source, plan, None, None, where)
        parts = choice.map_groups(partial(_tokens_in_group, choice))
        tokens = cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))
        if not len(tokens):
            raise ActstoreError(f"No token of {plan.label} passes --where {where}.")
        return tokens

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, kept: np.ndarray) -> "Tokens":
        return Tokens(*(getattr(self, each.name)[kept] for each in fields(self)))

    @property
    def digest(self) -> str:
        return digest_of(*(getattr(self, each.name) for each in fields(self)))


def split_tokens(
    source: StoreSource, plan: ModelPlan, tokens: Tokens, settings: ProbeSettings
) -> tuple[Tokens, Tokens]:
    """Return the tokens of the training texts and of the test texts, which are split as for `regress` of texts."""
    task = Task("", None, Definition.of_every("text", "any"), outline_of(source))
    where = f"text <= {tokens.texts.max()}" if len(plan.segments) < len(source.manifest().segments) else None
    sample = read_sample(source, "lens", task.definition, plan, where, settings.group_by)
    no_labels = Labels("class", [""], np.zeros(len(sample.examples), np.int32))
    data = TaskData(task, [sample], no_labels, None, grouping_column(sample, settings))
    (seed,) = settings.seed_list
    (fold,) = Design.of(data, Stores.of(source, settings), settings, seed).folds
    (is_tested,) = fold.tests.values()
    train = tokens.take(np.isin(tokens.texts, sample.texts[fold.train]))
    test = tokens.take(np.isin(tokens.texts, sample.texts[is_tested]))
    if len(np.unique(train.texts)) < 2 or not len(test):
        raise ActstoreError(
            f"Of these {len(tokens):,} tokens, {len(train):,} are in training texts and {len(test):,} in test texts, "
            "which is too few for a map. Choose more texts, or draw the splits with --split-by text."
        )
    return train, replace(test, groups=data.groups[np.searchsorted(sample.texts, test.texts)])


def _tokens_in_group(choice: UnitChoice, group: range) -> Tokens:
    """Read the chosen tokens of one group of segments."""
    plan = choice.plan
    rows = choice.in_group(group).with_rows().rows.ends(choice.pool)
    tables = SegmentTables(choice.source, group, ["position", "token_id"])
    table = tables.table(plan, "tokens")
    numbers = tables.table(plan, "rows")["token"].to_numpy()[rows - tables.first_row(plan)]
    texts = table["text"].to_numpy()
    ids = table["token_id"].to_numpy().astype(np.int64)
    next_ids = np.append(np.where(texts[1:] == texts[:-1], ids[1:], -1), -1)
    store_texts = texts[numbers].astype(np.int64) + tables.first_item(plan, "text")
    return Tokens(
        rows, store_texts, store_texts, table["position"].to_numpy()[numbers], ids[numbers], next_ids[numbers]
    )
