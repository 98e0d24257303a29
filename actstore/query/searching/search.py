"""The stored rows that score highest or lowest on some directions: exactly, in one pass, with flat memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.compute.arrays import array_backend, on_host
from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.placement import Placement
from actstore.groups import blocks
from actstore.messages import ActstoreError, notify, require_choice, with_common_notices, without_repeated_notices
from actstore.options import Numbers
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Pooling, Subset
from actstore.query.searching.contexts import in_context
from actstore.query.selecting.segments import groups_for
from actstore.query.selecting.selection import UnitChoice, choose_heads, choose_layer, choose_pool, default_unit
from actstore.query.selecting.units import UNITS
from actstore.query.sources.base import StoreSource

MOST_HITS = 1_000_000  # k times the queries
_LARGEST = 1e20  # so that no float32 score overflows
MEASURES, SIDES = ("dot", "cosine"), ("top", "bottom", "both")


@dataclass(frozen=True)
class SearchOptions:
    """All of a search but its directions. Plain data, so that a service can be asked it."""

    model: str | None
    component: str
    layer: Numbers | None
    heads: Numbers | None
    unit: str | None
    pool: str | None
    where: str | None
    k: int
    by: str
    side: str


class _Hits(NamedTuple):
    """Sorted by query, then from the highest score, then by item."""

    queries: np.ndarray
    items: np.ndarray
    scores: np.ndarray


class Search:
    """One layer's selected rows, ready to be searched."""

    def __init__(self, source: StoreSource, question: SearchOptions) -> None:
        require_choice("way to score", question.by, MEASURES)
        require_choice("side", question.side, SIDES)
        self.source, self.question = source, question
        self.plan, layer = choose_layer(source, question.model, question.component, question.layer, "A search")
        self.unit = require_choice("unit", question.unit or default_unit(self.plan), UNITS)
        self.pool = choose_pool(self.plan, question.pool)
        if str(question.heads) == "each":
            raise ActstoreError("A search takes heads side by side or their mean, not each.")
        reader = source.readers(self.plan, question.component, [layer])[layer]
        self.features = LayerFeatures(layer, [reader], choose_heads(self.plan, question.component, question.heads))

    def as_json(self) -> dict[str, Any]:
        heads = str(self.features.heads) if self.features.heads else None
        return asdict(self.question) | {"heads": heads, "layer": self.features.layer, "k": int(self.question.k)}

    def checked(self, directions: Any) -> np.ndarray:
        """As `(queries, dim)` float32."""
        width, k = self.features.vector_width, self.question.k
        try:
            queries = np.atleast_2d(on_host(directions).astype(np.float32))
        except (TypeError, ValueError) as error:
            raise ActstoreError(f"A direction is an array of {width:,} numbers, such as probe.direction.") from error
        if queries.ndim > 2 or queries.shape[1] != width or not len(queries):
            raise ActstoreError(
                f"These rows have a width of {width:,}, and the direction has the shape {on_host(directions).shape}."
            )
        if not (np.abs(queries) < _LARGEST).all() or not queries.any(axis=1).all():
            raise ActstoreError(f"A direction needs numbers below {_LARGEST:g}, and not all zeros.")
        if not 0 < k * len(queries) <= MOST_HITS:
            raise ActstoreError(f"A search gives from 1 to {MOST_HITS:,} rows, not {k:,} for each of {len(queries):,}.")
        return queries

    def vector_of_item(self, item: int) -> np.ndarray:
        """Of a subword, word or text by its number, whether or not it passes the filter."""
        firsts = self.plan.first_items(self.source.manifest(), self.unit)
        groups = groups_for(self.source, self.plan)
        for group in [group for group in groups if group.start < len(firsts) and firsts[group.start] <= item][-1:]:
            units = self._choice(None).in_group(group).with_rows()
            places = np.flatnonzero(units.items == item)
            if len(places):
                return self.features.read(Subset((Pooling(units.rows.take(places), units.pool),)))[0]
        raise ActstoreError(f"{self.plan.label} has no vector for the {self.unit} {item:,}.")

    def along(self, directions: Any, **placement: Any) -> pd.DataFrame:
        """On the server of a served store, and otherwise where `placement` says."""
        queries, checked = self.checked(directions), Placement(**placement)
        if (found := self.source.searched_elsewhere(self.as_json(), queries)) is None:
            with open_cluster(checked, "cupy", announces=bool(placement)) as cluster, without_repeated_notices():
                found = self.run(queries, cluster)
        if not len(found):
            notify(f"No {self.unit} passes where={self.question.where!r}.")
        elif self.question.side == "both" and (found.groupby("query")["score"].nunique() == 1).any():
            notify(f"Every {self.unit} has the same score along a direction, so its top and bottom are arbitrary.")
        return found

    def run(self, queries: np.ndarray, cluster: Cluster) -> pd.DataFrame:
        """With the columns `query` and `side`."""
        sides = SIDES[:2] if self.question.side == "both" else (self.question.side,)
        if self.question.by == "cosine":
            wide = queries.astype(np.float64)
            queries = (wide / np.linalg.norm(wide, axis=1, keepdims=True)).astype(np.float32)
        signs = np.array([1 if side == "top" else -1 for side in sides], np.float32)
        ways = cluster.n_workers
        groups = self._choice(self.question.where).groups()
        scan = partial(self._scan, queries, signs, cluster.gpu, groups, ways)
        found: list[_Hits] = []
        if cluster.client:
            cluster.require_on_workers(self.source.presence_check(), self.source.location)
            run_jobs(cluster, [Job(partial(scan, share)) for share in range(ways)], lambda _, hits: found.append(hits))
        hits = _best(found or [scan(0)], self.question.k)
        query, side = np.divmod(hits.queries, len(sides))
        table = in_context(self.source, self.plan, self.unit, hits.items)
        return table.assign(score=hits.scores * signs[side], query=query, side=np.array(sides)[side])

    def _choice(self, where: str | None) -> UnitChoice:
        return UnitChoice(self.source, self.plan, self.unit, self.pool, where)

    def _share(self, groups: list[range], share: int, ways: int) -> Iterator[tuple[Subset, np.ndarray]]:
        """Take whole groups of segments where there are enough to go round, and otherwise a part of each."""
        by_group = len(groups) >= ways
        choice = self._choice(self.question.where)
        for units in with_common_notices(choice.in_group, groups[share::ways] if by_group else groups):
            units = units.with_rows()
            size = len(units) if by_group else max(BLOCK_ROWS, -(-len(units) // ways))
            for rows in list(blocks(len(units), size))[slice(None) if by_group else slice(share, share + 1)]:
                yield Subset((Pooling(units.rows, units.pool),)).take(rows), units.items[rows]

    def _scan(
        self, queries: np.ndarray, signs: np.ndarray, gpu: int | None, groups: list[range], ways: int, share: int
    ) -> _Hits:
        k, by_cosine, count = self.question.k, self.question.by == "cosine", len(queries) * len(signs)
        best = _Hits(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
        to_beat = np.full(count, -np.inf, np.float32)
        with array_backend(gpu) as backend:
            xp, directions = backend.xp, backend.xp.asarray(queries)
            for subset, items in self._share(groups, share, ways):
                for block in self.features.blocks(subset, backend, with_norms=by_cosine, is_light=True):
                    if len(queries) == 1 and not backend.on_gpu:  # BLAS's own threads would only hold up the readers
                        scores = np.vecdot(block.values, directions)[None]
                    else:
                        scores = (block.values @ directions.T).T
                    if by_cosine:
                        scores /= xp.where(block.norms > 0, block.norms, np.float32(1))
                    scores = (backend.to_host(scores)[:, None] * signs[:, None]).reshape(count, -1)
                    passing = scores > to_beat[:, None]  # later rows lose ties
                    if scores.shape[1] > k and np.count_nonzero(passing) > 2 * k * count:
                        passing &= scores >= np.partition(scores, -k, axis=1)[:, -k, None]
                    if passing.any():
                        query, row = np.nonzero(passing)
                        best = _best([best, _Hits(query, items[block.rows][row], scores[query, row])], k)
                        sizes = np.bincount(best.queries, minlength=count)
                        to_beat[sizes == k] = best.scores[np.cumsum(sizes)[sizes == k] - 1]
        return best


def _best(parts: list[_Hits], k: int) -> _Hits:
    queries, items, scores = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.lexsort([items, -scores, queries])
    order = order[np.arange(len(order)) - np.searchsorted(queries[order], queries[order]) < k]
    return _Hits(queries[order], items[order], scores[order])
