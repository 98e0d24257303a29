"""Implements `--context document`, which joins each document's sentences into one text for the model to read."""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import MODEL_INPUT_TABLES, Corpus, as_strings
from actstore.messages import ActstoreError

_BETWEEN_SENTENCES = " "


def join_documents(corpus: Corpus) -> Corpus:
    """Join each run of texts that share a `document` and a `split` into one text.

    The words gain a column `sentence`, the number of the text that they were in. A text column whose value differs
    within a document moves to the words.
    """
    if "sentence" in corpus.words:  # it has been joined already
        return corpus
    _require_documents(corpus)
    texts = corpus.texts

    codes = np.stack([as_strings(texts[name].array).codes for name in ("document", "split")])
    opens_document = np.diff(codes, prepend=-1).any(axis=0)
    document_of_sentence = np.cumsum(opens_document, dtype=np.int32) - 1
    first_sentences = np.flatnonzero(opens_document)

    lengths = texts["text"].str.len().to_numpy() + len(_BETWEEN_SENTENCES)
    starts = np.cumsum(lengths) - lengths
    start_in_document = (starts - starts[first_sentences][document_of_sentence]).astype(np.int32)

    def move_to_documents(table: pd.DataFrame) -> pd.DataFrame:
        """Make a table's text numbers and offsets refer to documents instead of sentences."""
        sentence = table["text"].to_numpy()
        offset_columns = [name for name in ("start", "end", "start2", "end2") if name in table]
        offsets = {name: table[name] + start_in_document[sentence] for name in offset_columns}
        return table.assign(text=document_of_sentence[sentence], **offsets)

    labels = texts.drop(columns="text")
    varying = [name for name in labels if labels[name].groupby(document_of_sentence).nunique(dropna=False).max() > 1]
    sentence_of_word = corpus.words["text"].to_numpy()
    moved_labels = {name: labels[name].array[sentence_of_word] for name in varying if name not in corpus.words}
    words = move_to_documents(corpus.words).assign(sentence=sentence_of_word, **moved_labels)

    documents = labels.drop(columns=varying).iloc[first_sentences].reset_index(drop=True)
    documents.insert(0, "text", texts["text"].groupby(document_of_sentence).agg(_BETWEEN_SENTENCES.join))
    spans = {name: move_to_documents(table) for name, table in corpus.spans.items()}
    return replace(corpus, texts=documents, words=words, spans=spans)


def _require_documents(corpus: Corpus) -> None:
    """Refuse a corpus in which some text has no document, or whose texts are chats, pairs or token ids."""
    has_plain_texts = not set(MODEL_INPUT_TABLES) & set(corpus.spans)
    has_documents = "document" in corpus.texts and not (as_strings(corpus.texts["document"].array) == "").any()
    if not (has_plain_texts and has_documents):
        raise ActstoreError(
            "--context document needs every sentence to belong to a document: by # newdoc in CoNLL-U, "
            "-DOCSTART- in CoNLL columns, a file each for trees, or a document column in a table."
        )
