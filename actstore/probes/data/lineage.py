"""Recovers, from a copy's lineage, what the store that it was copied from would draw its splits from."""

import numpy as np
import pandas as pd

from actstore.corpus.tables import SOURCE_ADDITION, SOURCE_ROW
from actstore.groups import linked
from actstore.probes.data.splits import DrawInputs
from actstore.query.copying.lineage import ABSENT, GROUPS, STRATA, original_additions, read_lineage
from actstore.query.sources.base import StoreSource


def original_draw_inputs(
    source: StoreSource, task: str, group_by: str | None, texts: np.ndarray, own: DrawInputs, is_stratified: bool
) -> DrawInputs | None:
    """Return the examples as the original store had them, followed by one for each text that the copy left out.

    `texts` has each example's number in the copy. Return None if the store is no such copy, or if the groups of its
    examples are not those that were recorded.
    """
    lineage = read_lineage(source)
    if lineage is None:
        return None
    copied_rows = np.flatnonzero(lineage["text"] != ABSENT)
    was_copied = texts < len(copied_rows)  # and not appended since
    rows = copied_rows[texts[was_copied]]

    # Labels that came after the copy say nothing of the texts that it left out.
    strata = own.strata.copy()
    recorded = np.full(len(lineage), ABSENT if task else 0)  # without a task, every text is taken to have examples
    recorded = np.asarray(lineage.get(STRATA + task.removesuffix(":class"), recorded))
    if not is_stratified:
        recorded = np.minimum(recorded, 0)
    left_out = np.zeros(0, np.int64)
    if (recorded[rows] != ABSENT).all():
        strata[was_copied] = recorded[rows]
        left_out = np.flatnonzero((lineage["text"] == ABSENT) & (recorded != ABSENT))

    group_of_row = _recorded_groups(lineage, group_by, np.union1d(rows, left_out))
    if group_of_row is None:
        return None
    # An appended example joins its group if that was copied, and otherwise starts a new one.
    renumbered = np.arange(own.groups.max() + 1) + group_of_row.max() + 1
    renumbered[own.groups[was_copied]] = group_of_row[rows]
    if not np.array_equal(renumbered[own.groups[was_copied]], group_of_row[rows]):
        return None
    return DrawInputs(
        groups=np.append(renumbered[own.groups], group_of_row[left_out]),
        strata=np.append(strata, recorded[left_out]),
        additions=np.append(original_additions(lineage, source, texts), lineage["addition"].to_numpy()[left_out]),
    )


def _recorded_groups(lineage: pd.DataFrame, group_by: str | None, rows: np.ndarray) -> np.ndarray | None:
    """Number the groups of these rows of the lineage in the order that `TaskData` does. Other rows get 0.

    Return None if the column `group_by` was not recorded.
    """
    strings = lineage[f"{GROUPS}text"].to_numpy(np.int64)[rows]
    columns = {name.lower(): name for name in lineage}
    column = "addition" if group_by == SOURCE_ADDITION else columns.get(f"{GROUPS}{group_by}".lower())
    if group_by is None:
        groups = strings
    elif group_by.lower() == "text":
        groups = rows
    elif column is None:
        return None
    else:
        values = lineage[column].to_numpy()[rows]
        groups = np.where(values == ABSENT, len(lineage) + rows, pd.factorize(values)[0])
    if group_by == SOURCE_ROW and len(rows):
        groups = linked(groups, strings)
    group_of_row = np.zeros(len(lineage), np.int64)
    group_of_row[rows] = groups
    return group_of_row
