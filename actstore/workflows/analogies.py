"""Word analogies in a model's input embeddings, with whole-word tokens and with averaged subwords."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.messages import ActstoreError, notify
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.files import Location

BUNDLED = Path(__file__).with_name("analogies.txt")
MAX_ANALOGIES = 100_000
_WORDS = ["a", "b", "c", "d"]


def rank_analogies(
    model: Any, data: Location = BUNDLED, *, out: Location | None = None, tokenizer: Any = None, **settings: Any
) -> Results:
    """The rank of `d` among the vocabulary by cosine to `b - a + c`. `results.table("analogies")` has the ranks.

    Args:
        model: As for `extract_activations`.
        data: A text file with the four words `a b c d` on each line. Default: 24 bundled English ones.
        out: A results folder to add to. Default: a temporary one.
        **settings: `name`, `revisions`, `trust_remote_code` or `encoding`, as in `ExtractSettings`.
    """
    from actstore.extract.settings import ExtractSettings
    from actstore.models.sources import find_models

    options, folder = ExtractSettings(**settings), ResultsFolder(out)
    analogies = _read(DataFile(Path(data), options.encoding))
    corpus = {"name": Path(data).stem, "identity": hashlib.sha256(analogies.to_csv().encode()).hexdigest()[:32]}
    hashed = {"analysis": "analogies", "corpus": corpus, "extraction": {}, "settings": {}}
    only: dict[str, list] = {"run": [], "model": []}
    with folder.merging_afterwards():
        for own in find_models(model, options, tokenizer):
            stamp = own.origin()["stamp"]
            run = folder.claim_run(hashed, {}, models={own.label: {"stamp": stamp}})
            only = {"run": [*only["run"], run], "model": [*only["model"], own.label]}
            if stamp and len(folder.read("analogies", {"run": [run], "model": [own.label]})):
                notify(f"The analogies of {own.label} are already in {folder.path}.")
                continue
            ranks = _ranks(analogies, own.input_embeddings(), own.tokenizer)
            folder.add(analogies=pd.DataFrame({"run": run, "model": own.label, "step": own.step, **analogies, **ranks}))
    return Results(folder, only)


def _read(file: DataFile) -> pd.DataFrame:
    rows: list[list[str]] = []
    for number, line in file.lines():
        words = line.replace(",", " ").replace(";", " ").split()
        if not words or words[0][0] in "#:" or [word.lower() for word in words] == _WORDS:
            continue
        if len(words) != len(_WORDS) or len(rows) >= MAX_ANALOGIES:
            raise file.error(
                number, f"expected four words, as in `man king woman queen`, on up to {MAX_ANALOGIES:,} lines."
            )
        rows.append(words)
    if not rows:
        raise ActstoreError(f"There is no analogy in {file.path}.")
    return pd.DataFrame(rows, columns=_WORDS)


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
        a, b, c, d = (embeddings[own].mean(axis=0) for own in ids)
        similarity = embeddings @ (b - a + c) / lengths
        own = similarity[ids[3][0]] if len(ids[3]) == 1 else d @ (b - a + c) / np.linalg.norm(d)
        return 1 + int(np.count_nonzero(similarity > own))

    ways = {"rank_whole_words": whole_word, "rank_subwords": subwords}
    return {name: [rank(list(map(way, words))) for words in analogies.to_numpy()] for name, way in ways.items()}
