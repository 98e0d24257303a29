"""Word analogies in a model's input embeddings: how high the word d ranks among the tokens nearest to b - a + c.

Each analogy is ranked twice: with a single token for each whole word, and with the mean of each word's subwords.
`workflows/analogies.py` finds the models and runs this analysis.
"""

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

WORDS = ["a", "b", "c", "d"]  # the columns of a table of analogies: a is to b as c is to d
_RANK_TITLES = {"rank_whole_words": "whole words", "rank_subwords": "averaged subwords"}
_ANALOGIES_LISTED = 50


@dataclass(frozen=True)
class EmbeddingModel:
    """What analogies need of a model, which is only its input embeddings and its tokenizer."""

    label: str
    step: int | None
    identity: dict[str, str]  # equal for models that have the same embeddings and tokenizer
    load: Callable[[], tuple[np.ndarray, Any]]  # returns the `(vocabulary, dim)` embeddings and the tokenizer


class Analogies(Analysis[EmbeddingModel]):
    """Ranks a table of analogies in several models. A planned result is all of one model's ranks."""

    name = "analogies"
    title = "Analogies"
    table = "analogies"
    settings_type = Placement

    def __init__(self, analogies: pd.DataFrame, corpus: dict[str, str], models: Sequence[EmbeddingModel]) -> None:
        """Take a table with the columns `WORDS`. `corpus` has the name and identity that `runs.json` gives it."""
        self.settings = Placement()
        self._analogies = analogies
        self._corpus = corpus
        self._models = models

    def planned_results(self) -> list[PlannedResult[EmbeddingModel]]:
        """Plan a result for each model, to be computed in this process."""
        settings = RunSettings({"analysis": self.name, "corpus": self._corpus, "extraction": {}, "settings": {}}, {})
        planned = []
        for model in self._models:
            models = {model.label: {**model.identity, "step": model.step}}
            cache_key = CacheKey(settings, named_inputs(models, {}), models=models)
            place = {"model": model.label, "step": model.step}
            planned.append(PlannedResult([place], cache_key, model, library=None, runs_here=True))
        return planned

    def jobs(self, missing: Sequence[PlannedResult[EmbeddingModel]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield a job for each model, which loads its embeddings and ranks every analogy."""

        def rank(model: EmbeddingModel) -> dict[str, list[float]]:
            embeddings, tokenizer = model.load()
            return _rank_answers(self._analogies, embeddings, tokenizer)

        def record(result: PlannedResult[EmbeddingModel], ranks: dict[str, list[float]]) -> Output:
            return Output({self.table: [pd.DataFrame({**result.keys[0], **self._analogies, **ranks})]})

        for result in missing:
            yield Job(partial(rank, result.subject), uses_every_core=True), partial(record, result)

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Give each model's median ranks, over the analogies that have both."""
        for model, model_rows in rows.groupby("model", sort=False):
            both = model_rows.dropna(subset=list(_RANK_TITLES))
            if not len(both):
                yield f"{model}: no analogy has both ranks."
                continue
            medians = " and ".join(f"{both[column].median():g} with {title}" for column, title in _RANK_TITLES.items())
            yield f"{model}: over {len(both):,} analogies, the answer's median rank is {medians}."

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Draw a scatter plot of each analogy's rank with subwords against its rank with whole words."""
        table = results.table(cls.table, run=run).dropna(subset=list(_RANK_TITLES))
        styles = line_styles(table.assign(series=table["model"]))
        figure, (axes,) = panels(1, width=4.2, height=3)
        for model, rows in table.groupby("model", sort=False):
            style: dict[str, Any] = styles[model] | {"linestyle": "", "markersize": 5, "alpha": 0.7}
            axes.plot(rows["rank_whole_words"], rows["rank_subwords"], label=model, **style)
        axes.axline((1, 1), (10, 10), color="grey", linewidth=1)
        axes.set(xscale="log", yscale="log", xlabel="rank with whole-word tokens", ylabel="rank with averaged subwords")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        legend_below(figure)
        caption = "Above the line, averaging subwords ranks the answer worse."
        yield Plot("analogies", "Analogies", caption, figure, table[["model", *WORDS, *_RANK_TITLES]])

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List each model's first analogies with their two ranks, and give the median ranks in the caption."""
        for model, model_rows in rows.groupby("model", sort=False):
            with_both_ranks = model_rows.dropna(subset=list(_RANK_TITLES))
            rank_cells = {}
            medians = []
            for column, title in _RANK_TITLES.items():
                rank_cells[title] = model_rows[column].map(lambda rank: number(rank, ",.0f"))
                medians.append(f"{number(with_both_ranks[column].median(), 'g')} with {title}")
            caption = f"Median of the {len(with_both_ranks):,} that have both: {' and '.join(medians)}."
            cells = model_rows[WORDS].assign(**rank_cells).head(_ANALOGIES_LISTED)
            yield Listing(f"Rank of d for b - a + c in {model}", caption, cells)


def _rank_answers(analogies: pd.DataFrame, embeddings: np.ndarray, tokenizer: Any) -> dict[str, list[float]]:
    """Rank each analogy's d among all tokens by cosine similarity to b - a + c. Return the two columns of ranks.

    The best rank is 1. A rank is NaN if one of the four words cannot be encoded in that column's way.
    """
    embeddings = embeddings[: len(tokenizer)]  # any further rows are padding
    norms = np.linalg.norm(embeddings, axis=1).clip(1e-20)

    def encode_subwords(word: str) -> list[int]:
        """Return the word's token ids, or none if the tokenizer does not know all of it."""
        ids = tokenizer(word, add_special_tokens=False)["input_ids"]
        return [] if tokenizer.unk_token_id in ids else ids

    def encode_whole_word(word: str) -> list[int]:
        """Return the one id of the word after a space, or else of the bare word. Return none if both are split."""
        for spelling in (f" {word}", word):
            ids = encode_subwords(spelling)
            if len(ids) == 1:
                return ids
        return []

    def rank(ids_by_word: list[list[int]]) -> float:
        """Return the rank of d, given the ids of a, b, c and d. A word's vector is the mean of its tokens'."""
        if not all(ids_by_word):
            return np.nan
        a, b, c, d = (embeddings[ids].mean(axis=0) for ids in ids_by_word)
        query = b - a + c
        similarities = embeddings @ query / norms
        d_ids = ids_by_word[3]
        # A single token's similarity is looked up, so that rounding cannot make it outrank itself.
        d_similarity = similarities[d_ids[0]] if len(d_ids) == 1 else d @ query / np.linalg.norm(d)
        return 1 + int(np.count_nonzero(similarities > d_similarity))

    ranks: dict[str, list[float]] = {"rank_whole_words": [], "rank_subwords": []}
    for words in analogies.to_numpy():
        ranks["rank_whole_words"].append(rank([encode_whole_word(word) for word in words]))
        ranks["rank_subwords"].append(rank([encode_subwords(word) for word in words]))
    return ranks
