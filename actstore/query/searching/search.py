"""Finds the stored rows that score highest or lowest along some directions.

The search is exact. It scans the layer once and keeps only the best `k` rows so far, so its memory does not grow with
the store. Each direction and side has a ranking of its own. The bottom is found as the top of the negated scores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.compute.arrays import Array, ArrayBackend, array_backend, on_host
from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.placement import Placement
from actstore.groups import blocks
from actstore.messages import ActstoreError, notify, require_choice, with_common_notices, without_repeated_notices
from actstore.options import Numbers
from actstore.query.reading.features import BLOCK_ROWS, FeatureBlock, LayerFeatures, Pooling, Subset
from actstore.query.searching.contexts import in_context
from actstore.query.selecting.segments import groups_for
from actstore.query.selecting.selection import (
    UnitChoice,
    choose_heads,
    choose_layer,
    choose_pool,
    default_unit,
    pool_for,
)
from actstore.query.selecting.units import UNITS
from actstore.query.sources.base import StoreSource

MAX_HITS_PER_SEARCH = 1_000_000  # k times the number of directions
_MAX_MAGNITUDE = 1e20  # of a direction's numbers, so that no float32 score overflows
MEASURES = ("dot", "cosine")
SIDES = ("top", "bottom", "both")


@dataclass(frozen=True)
class SearchOptions:
    """All of a search but its directions, as `Store.top` describes it. It is plain data, so a server can be sent it."""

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
    """Equally long arrays with an entry for each hit."""

    rankings: np.ndarray  # its direction's number times the number of sides, plus its side's number
    items: np.ndarray  # its number among the store's subwords, words or texts
    scores: np.ndarray  # negated for the bottom side


class Search:
    """One layer's selected rows, ready to be searched. Making one checks the options against the store."""

    def __init__(self, source: StoreSource, options: SearchOptions) -> None:
        require_choice("way to score", options.by, MEASURES)
        require_choice("side", options.side, SIDES)
        self.source = source
        self.plan, component, layer = choose_layer(source, options.model, options.component, options.layer, "A search")
        options = replace(options, component=component)
        self.options = options
        self.unit = require_choice("unit", options.unit or default_unit(self.plan), UNITS)
        self.pool = choose_pool(self.plan, pool_for(self.plan, options.component, options.pool))
        if str(options.heads) == "each":
            raise ActstoreError("A search takes heads side by side or their mean, not each.")
        reader = source.readers(self.plan, options.component, [layer])[layer]
        self.features = LayerFeatures(layer, [reader], choose_heads(self.plan, options.component, options.heads))

    def as_json(self) -> dict[str, Any]:
        """Return the options as JSON values, with the layer and the heads that they resolved to."""
        heads = str(self.features.heads) if self.features.heads else None
        return asdict(self.options) | {"heads": heads, "layer": self.features.layer, "k": int(self.options.k)}

    def check_directions(self, directions: Any) -> np.ndarray:
        """Return one direction or several as float32 `(directions, dim)`, or raise an error if they cannot be used."""
        width = self.features.vector_width
        try:
            array = np.atleast_2d(on_host(directions).astype(np.float32))
        except (TypeError, ValueError) as error:
            raise ActstoreError(f"A direction is an array of {width:,} numbers, such as probe.direction.") from error
        if array.ndim > 2 or array.shape[1] != width or not len(array):
            raise ActstoreError(
                f"These rows have a width of {width:,}, and the direction has the shape {on_host(directions).shape}."
            )
        if not (np.abs(array) < _MAX_MAGNITUDE).all() or not array.any(axis=1).all():
            raise ActstoreError(f"A direction needs numbers below {_MAX_MAGNITUDE:g}, and not all zeros.")
        k = self.options.k
        if not 0 < k * len(array) <= MAX_HITS_PER_SEARCH:
            raise ActstoreError(
                f"A search gives from 1 to {MAX_HITS_PER_SEARCH:,} rows, not {k:,} for each of {len(array):,}."
            )
        return array

    def vector_of_item(self, item: int) -> np.ndarray:
        """Read the vector of the subword, word or text with this number, whether or not it passes the filter."""
        first_items = self.plan.first_items(self.source.manifest(), self.unit)
        groups_up_to_item = [
            group
            for group in groups_for(self.source, self.plan)
            if group.start < len(first_items) and first_items[group.start] <= item
        ]
        if groups_up_to_item:
            units = self._unit_choice(where=None).in_group(groups_up_to_item[-1]).with_rows()
            positions = np.flatnonzero(units.items == item)
            if len(positions):
                subset = Subset((Pooling(units.rows.take(positions), units.pool),))
                return self.features.read(subset)[0]
        raise ActstoreError(f"{self.plan.label} has no vector for the {self.unit} {item:,}.")

    def along(self, directions: Any, **placement: Any) -> pd.DataFrame:
        """Search along some directions, and return the table that `run` describes.

        A served store is searched by its server. Any other is searched on the workers or GPUs that `placement` names.
        """
        directions = self.check_directions(directions)
        checked_placement = Placement(**placement)
        hits = self.source.search_on_server(self.as_json(), directions)
        if hits is None:
            with (
                open_cluster(checked_placement, "cupy", announces=bool(placement)) as cluster,
                without_repeated_notices(),
            ):
                hits = self.run(directions, cluster)
        if not len(hits):
            notify(f"No {self.unit} passes where={self.options.where!r}.")
        elif self.options.side == "both" and (hits.groupby("query")["score"].nunique() == 1).any():
            notify(f"Every {self.unit} has the same score along a direction, so its top and bottom are arbitrary.")
        return hits

    def run(self, directions: np.ndarray, cluster: Cluster) -> pd.DataFrame:
        """Scan the layer along checked directions, with a share of the rows on each worker, and merge the hits.

        The table has the columns of `in_context`, and `score`, `side` and `query`, which is the direction's number.
        """
        sides = ("top", "bottom") if self.options.side == "both" else (self.options.side,)
        signs = np.array([1 if side == "top" else -1 for side in sides], np.float32)
        if self.options.by == "cosine":
            precise = directions.astype(np.float64)
            directions = (precise / np.linalg.norm(precise, axis=1, keepdims=True)).astype(np.float32)
        n_shares = cluster.n_workers
        groups = self._unit_choice(self.options.where).groups()
        scan = partial(self._scan, directions, signs, cluster.gpu, groups, n_shares)
        hits_by_share: list[_Hits] = []
        if cluster.client:
            cluster.require_on_workers(self.source.presence_check(), self.source.location)
            jobs = [Job(partial(scan, share)) for share in range(n_shares)]
            run_jobs(cluster, jobs, lambda _, hits: hits_by_share.append(hits))
        else:
            hits_by_share.append(scan(0))
        hits = _top_k(hits_by_share, self.options.k)
        direction, side = np.divmod(hits.rankings, len(sides))
        table = in_context(self.source, self.plan, self.unit, hits.items)
        return table.assign(score=hits.scores * signs[side], query=direction, side=np.array(sides)[side])

    def _unit_choice(self, where: str | None) -> UnitChoice:
        return UnitChoice(self.source, self.plan, self.unit, self.pool, where)

    def _rows_of_share(self, groups: list[range], share: int, n_shares: int) -> Iterator[tuple[Subset, np.ndarray]]:
        """Yield the rows that one worker scans, as subsets and the numbers of their units.

        A worker takes whole groups of segments if there are enough to go round, and otherwise a part of each group.
        """
        takes_whole_groups = len(groups) >= n_shares
        own_groups = groups[share::n_shares] if takes_whole_groups else groups
        choice = self._unit_choice(self.options.where)
        for units in with_common_notices(choice.in_group, own_groups):
            units = units.with_rows()
            if takes_whole_groups:
                own_parts = list(blocks(len(units), len(units)))
            else:
                part_size = max(BLOCK_ROWS, -(-len(units) // n_shares))  # rounded up
                own_parts = list(blocks(len(units), part_size))[share : share + 1]
            for rows in own_parts:  # one, or none if there are too few units
                yield Subset((Pooling(units.rows, units.pool),)).take(rows), units.items[rows]

    def _scan(
        self, directions: np.ndarray, signs: np.ndarray, gpu: int | None, groups: list[range], n_shares: int, share: int
    ) -> _Hits:
        """Return the best `k` hits of each ranking in one worker's share of the rows. `signs` has one for each side."""
        k = self.options.k
        is_cosine = self.options.by == "cosine"
        n_rankings = len(directions) * len(signs)
        best = _Hits(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
        score_to_beat = np.full(n_rankings, -np.inf, np.float32)  # each ranking's k-th best so far
        with array_backend(gpu) as backend:
            on_device = backend.xp.asarray(directions)
            for subset, items in self._rows_of_share(groups, share, n_shares):
                for block in self.features.blocks(subset, backend, with_norms=is_cosine, is_read_bound=True):
                    scores = _score_block(block, on_device, backend, is_cosine)
                    scores = (scores[:, None] * signs[:, None]).reshape(n_rankings, -1)  # (rankings, rows)
                    is_candidate = scores > score_to_beat[:, None]  # later rows lose ties
                    if scores.shape[1] > k and np.count_nonzero(is_candidate) > 2 * k * n_rankings:
                        # Sorting so many would be slow, and only the block's own top k can matter.
                        is_candidate &= scores >= np.partition(scores, -k, axis=1)[:, -k, None]
                    if not is_candidate.any():
                        continue
                    rankings, rows = np.nonzero(is_candidate)
                    candidates = _Hits(rankings, items[block.rows][rows], scores[rankings, rows])
                    best = _top_k([best, candidates], k)
                    n_hits = np.bincount(best.rankings, minlength=n_rankings)
                    is_full = n_hits == k
                    last_hits = np.cumsum(n_hits)[is_full] - 1
                    score_to_beat[is_full] = best.scores[last_hits]
        return best


def _score_block(block: FeatureBlock, directions: Array, backend: ArrayBackend, is_cosine: bool) -> np.ndarray:
    """Return `(directions, rows)` dot products on the host. For cosines, each is divided by its row's norm."""
    if len(directions) == 1 and not backend.on_gpu:  # BLAS's own threads would only hold up the readers
        scores = np.vecdot(block.values, directions)[None]
    else:
        scores = (block.values @ directions.T).T
    if is_cosine:
        scores /= backend.xp.where(block.norms > 0, block.norms, np.float32(1))
    return backend.to_host(scores)


def _top_k(parts: list[_Hits], k: int) -> _Hits:
    """Merge hits and keep the best `k` of each ranking, sorted by ranking, then by falling score, then by item."""
    rankings = np.concatenate([part.rankings for part in parts])
    items = np.concatenate([part.items for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    order = np.lexsort([items, -scores, rankings])
    sorted_rankings = rankings[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_rankings, sorted_rankings)  # from 0 within each ranking
    kept = order[ranks < k]
    return _Hits(rankings[kept], items[kept], scores[kept])
