"""`--context document`: each document's sentences as one text."""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import MODEL_INPUT_TABLES, Corpus, as_strings
from actstore.messages import ActstoreError

_BETWEEN = " "


def join_documents(corpus: Corpus) -> Corpus:
    """Words gain `sentence`, and the text columns that differ within a document."""
    if "sentence" in corpus.words:
        return corpus
    texts = corpus.texts
    if (
        set(MODEL_INPUT_TABLES) & set(corpus.spans)
        or "document" not in texts
        or (as_strings(texts["document"].array) == "").any()
    ):
        raise ActstoreError(
            "--context document needs every sentence to belong to a document: by # newdoc in CoNLL-U, "
            "-DOCSTART- in CoNLL columns, a file each for trees, or a document column in a table."
        )
    codes = np.stack([as_strings(texts[name].array).codes for name in ("document", "split")])
    opens = np.diff(codes, prepend=-1).any(axis=0)
    document, firsts = np.cumsum(opens, dtype=np.int32) - 1, np.flatnonzero(opens)
    lengths = texts["text"].str.len().to_numpy() + len(_BETWEEN)
    starts = np.cumsum(lengths) - lengths
    shift = (starts - starts[firsts][document]).astype(np.int32)

    def moved(table: pd.DataFrame) -> pd.DataFrame:
        sentence = table["text"].to_numpy()
        offsets = {name: table[name] + shift[sentence] for name in ("start", "end", "start2", "end2") if name in table}
        return table.assign(text=document[sentence], **offsets)

    labels = texts.drop(columns="text")
    varying = [name for name in labels if labels[name].groupby(document).nunique(dropna=False).max() > 1]
    sentence = corpus.words["text"].to_numpy()
    words = moved(corpus.words).assign(
        sentence=sentence, **{n: labels[n].array[sentence] for n in varying if n not in corpus.words}
    )
    joined = labels.drop(columns=varying).iloc[firsts].reset_index(drop=True)
    joined.insert(0, "text", texts["text"].groupby(document).agg(_BETWEEN.join))
    return replace(
        corpus, texts=joined, words=words, spans={name: moved(table) for name, table in corpus.spans.items()}
    )
