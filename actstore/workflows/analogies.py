"""Reads a file of word analogies and finds the models, for the analysis that ranks them in input embeddings."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from actstore.analysis.driver import run_analysis
from actstore.corpus.datafile import DataFile
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError
from actstore.models.choosing import find_models
from actstore.probes.analyses.analogies import WORDS, Analogies, EmbeddingModel
from actstore.results.view import Results
from actstore.store.io.files import Location

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource

BUNDLED = Path(__file__).with_name("analogies.txt")
MAX_ANALOGIES = 100_000


def rank_analogies(
    model: Any, data: Location = BUNDLED, *, out: Location | None = None, tokenizer: Any = None, **settings: Any
) -> Results:
    """Test a model's input embeddings on analogies of the form "`a` is to `b` as `c` is to `d`".

    The vocabulary is ranked by cosine similarity to `b - a + c`, and `results.table("analogies")` has the rank of `d`.

    Args:
        model: As for `extract_activations`.
        data: A text file with the four words `a b c d` on each line. Default: 24 bundled English ones.
        out: A results folder to add to. Default: a temporary one.
        **settings: `name`, `revisions`, `trust_remote_code` or `encoding`, as in `ExtractSettings`.
    """

    options = ExtractSettings(**settings)
    analogies = _read_analogies(DataFile(Path(data), options))
    corpus = {"name": Path(data).stem, "identity": hashlib.sha256(analogies.to_csv().encode()).hexdigest()[:32]}
    models = [_embedding_model(source) for source in find_models(model, options, tokenizer)]
    return run_analysis(lambda: Analogies(analogies, corpus, models), out)


def _embedding_model(source: "ModelSource") -> EmbeddingModel:
    """Describe a model for the analysis, with a function that loads its embeddings only when they are needed.

    A checkpoint is identified by its files, so that it need not be loaded. A loaded model is identified by its values.
    """
    from actstore.models.opening import input_embeddings

    stamp = source.origin()["stamp"]
    if not stamp:
        stamp = hashlib.sha256(input_embeddings(source).tobytes()).hexdigest()[:32]
    identity = {"stamp": stamp, "tokenizer": source.tokenizer_digest}
    source.forget_tokenizer()
    return EmbeddingModel(source.label, source.step, identity, lambda: (input_embeddings(source), source.tokenizer))


def _read_analogies(file: DataFile) -> pd.DataFrame:
    """Read the four words on each line. Skip blank lines, a header, and lines that start with `#` or `:`."""
    rows: list[list[str]] = []
    for number, line in file.lines():
        words = line.replace(",", " ").replace(";", " ").split()
        is_header = [word.lower() for word in words] == WORDS
        if not words or words[0][0] in "#:" or is_header:
            continue
        if len(words) != len(WORDS) or len(rows) >= MAX_ANALOGIES:
            cause = f"expected four words, as in `man king woman queen`, on up to {MAX_ANALOGIES:,} lines."
            raise file.error(number, cause)
        rows.append(words)
    if not rows:
        raise ActstoreError(f"There is no analogy in {file.path}.")
    return pd.DataFrame(rows, columns=WORDS)
