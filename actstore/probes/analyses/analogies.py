"""Word analogies in a model's input embeddings, with whole-word tokens and with averaged subwords."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, CacheKey, JobAndRecorder, Output, PlannedResult
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.compute.placement import Placement
from actstore.figures.drawing import Plot, legend_below, panels
from actstore.figures.listing import Listing, number
from actstore.figures.styles import line_styles
from actstore.results.ledger import named_inputs
from actstore.results.runs import RunSettings
from actstore.results.view import Results

WORDS = ["a", "b", "c", "d"]
_RANKS = {"rank_whole_words": "whole words", "rank_subwords": "averaged subwords"}


@dataclass(frozen=True)
class EmbeddingModel:
    """A model, as far as analogies need it."""

    label: str
    step: int | None
    identity: dict[str, str]  # equal where the embeddings and the tokenizer are
    load: Callable[[], tuple[np.ndarray, Any]]  # both of those


class Analogies(Analysis[EmbeddingModel]):
    name, title, table = "analogies", "Analogies", "analogies"
    settings_type = Placement

    def __init__(self, analogies: pd.DataFrame, corpus: dict[str, str], models: Sequence[EmbeddingModel]) -> None:
        self.settings, self._analogies, self._corpus, self._models = Placement(), analogies, corpus, models

    def wanted(self) -> list[PlannedResult[EmbeddingModel]]:
        settings = RunSettings({"analysis": self.name, "corpus": self._corpus, "extraction": {}, "settings": {}}, {})
        wanted = []
        for model in self._models:
            named = {model.label: {**model.identity, "step": model.step}}
            grounds = CacheKey(settings, named_inputs(named, {}), models=named)
            wanted.append(
                PlannedResult(
                    [{"model": model.label, "step": model.step}], grounds, model, library=None, runs_here=True
                )
            )
        return wanted

    def jobs(self, missing: Sequence[PlannedResult[EmbeddingModel]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        def rank(model: EmbeddingModel) -> dict[str, list[float]]:
            return _ranks(self._analogies, *model.load())

        def record(wanted: PlannedResult[EmbeddingModel], ranks: dict[str, list[float]]) -> Output:
            return Output({self.table: [pd.DataFrame({**wanted.keys[0], **self._analogies, **ranks})]})

        return (
            (Job(partial(rank, wanted.subject), uses_every_core=True), partial(record, wanted)) for wanted in missing
        )

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        table = results.table(cls.table, run=run).dropna(subset=list(_RANKS))
        styles = line_styles(table.assign(series=table["model"]))
        figure, (axes,) = panels(1, width=5, height=4)
        for model, rows in table.groupby("model", sort=False):
            points: dict[str, Any] = styles[model] | {"linestyle": "", "markersize": 5, "alpha": 0.7}
            axes.plot(rows["rank_whole_words"], rows["rank_subwords"], label=model, **points)
        axes.axline((1, 1), (10, 10), color="grey", linewidth=1)
        axes.set(xscale="log", yscale="log", xlabel="rank with whole-word tokens", ylabel="rank with averaged subwords")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        legend_below(figure)
        yield Plot("analogies", "Analogies", "Above the line, averaging subwords ranks the answer worse.", figure)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        for model, of_model in rows.groupby("model", sort=False):
            ranks = {title: of_model[name].map(lambda rank: number(rank, ",.0f")) for name, title in _RANKS.items()}
            both = of_model.dropna(subset=list(_RANKS))
            medians = " and ".join(f"{number(both[name].median(), 'g')} with {title}" for name, title in _RANKS.items())
            caption = f"Median of the {len(both):,} that have both: {medians}."
            yield Listing(f"Rank of d for b - a + c in {model}", caption, of_model[WORDS].assign(**ranks).head(50))


def _ranks(analogies: pd.DataFrame, embeddings: np.ndarray, tokenizer: Any) -> dict[str, list[float]]:
    embeddings = embeddings[: len(tokenizer)]  # any further rows are padding
    lengths = np.linalg.norm(embeddings, axis=1).clip(1e-20)

    def subwords(word: str) -> list[int]:
        ids = tokenizer(word, add_special_tokens=False)["input_ids"]
        return [] if tokenizer.unk_token_id in ids else ids

    def whole_word(word: str) -> list[int]:
        return next((ids for ids in map(subwords, (f" {word}", word)) if len(ids) == 1), [])

    def rank(ids: list[list[int]]) -> float:
        if not all(ids):
            return np.nan
        a, b, c, d = (embeddings[of_word].mean(axis=0) for of_word in ids)
        similarity = embeddings @ (b - a + c) / lengths
        of_answer = similarity[ids[3][0]] if len(ids[3]) == 1 else d @ (b - a + c) / np.linalg.norm(d)
        return 1 + int(np.count_nonzero(similarity > of_answer))

    ways = {"rank_whole_words": whole_word, "rank_subwords": subwords}
    return {name: [rank(list(map(way, words))) for words in analogies.to_numpy()] for name, way in ways.items()}
