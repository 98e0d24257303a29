"""Reading a store that many small appends have built, and probing a small part of a very large store."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from actstore import open_store
from actstore.corpus import Corpus
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes, open_results
from benchmarks.harness import Bench, print_usage, timed
from benchmarks.synthetic import byte_tokenizer, sentences

APPENDS = 300
TEXTS_PER_APPEND = 3
LARGE_STORE_WORDS = 20_000_000
KEPT_WORDS = 100_000

_SMALL_WIDTH = 32
_LARGE_WIDTH = 8
_WORDS_PER_TEXT = 20
_LETTERS_PER_WORD = 5
_VOCABULARY = 50_000
_TAGS = ["NOUN", "VERB", "ADJ", "ADV"]


def run(bench: Bench) -> None:
    _compare_appended(bench)
    _probe_large_store(bench)


def _compare_appended(bench: Bench) -> None:
    n_appends, texts_per_append = bench.size((APPENDS, TEXTS_PER_APPEND), (3, 20))
    n_texts = n_appends * texts_per_append
    stores = {
        "at once": small_store(bench.work / "at-once.zarr", n_texts, n_texts),
        "appended": small_store(bench.work / "appended.zarr", n_texts, texts_per_append),
    }
    uses: dict[str, Callable[[Path], object]] = {
        "select": lambda path: open_store(path).select(layers=1).values,
        "select with a filter": lambda path: open_store(path).select(layers=1, where="label == 'a'").values,
        "search": lambda path: open_store(path).top(np.ones(_SMALL_WIDTH), layer=1),
        "probe": lambda path: fit_probes(path, "label", layers=1),
    }
    print(f"\n{n_appends} appends of {texts_per_append} texts, against the same texts stored at once")
    for title, use in uses.items():
        use(stores["at once"])  # so that no contender pays for imports
        seconds = bench.medians({name: partial(timed, partial(use, path)) for name, path in stores.items()})
        ratio = seconds["appended"] / seconds["at once"]
        print(f"  {title:<40}{seconds['appended']:7.3f} s against {seconds['at once']:.3f} s: {ratio:.2f}x", flush=True)


def _probe_large_store(bench: Bench) -> None:
    n_words, n_kept = bench.size((LARGE_STORE_WORDS, KEPT_WORDS), (2000, 400))
    store = large_store(bench.work / "large.zarr", n_words, n_kept)
    filters = {
        "the first texts": f"text < {n_kept // _WORDS_PER_TEXT}",
        "texts from every segment": "genre == 'rare'",
        "words from every segment": "marked",
    }
    print(f"\nProbing {n_kept:,} of {n_words:,} words")
    for title, where in filters.items():
        with bench.scratch() as out:
            usage = bench.run_command(
                "probe", store, "--tasks", "upos", "--where", where, "--out", out, watch_memory=True
            )
            results = open_results(out)
            note = f"{len(results.examples):,} examples, accuracy {results.scores['accuracy'].item():.3f}"
        print_usage(title, usage, note)


def small_store(path: Path, count: int, texts_per_append: int) -> Path:
    """Store short labelled texts in a tiny random GPT-2, so many at a time."""
    import transformers

    if path.with_suffix(".done").exists():
        return path
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_embd=_SMALL_WIDTH, n_layer=1, n_head=2)
    model = transformers.GPT2Model(config).eval()
    tokenizer = byte_tokenizer()
    table = pd.DataFrame({"text": sentences(23 * count), "label": np.resize(["a", "b"], count)})
    for first in range(0, count, texts_per_append):
        extract_activations(model, table[first : first + texts_per_append], path, tokenizer=tokenizer, append=True)
    path.with_suffix(".done").touch()
    return path


def large_store(path: Path, n_words: int, n_kept: int) -> Path:
    """Store random words, whose vectors tell their tags."""
    if path.with_suffix(".done").exists():
        return path
    corpus = _random_corpus(n_words, n_kept)
    values = np.random.default_rng(1).standard_normal((n_words, _LARGE_WIDTH), np.float32)
    values[np.arange(n_words), corpus.words["upos"].array.codes] += 3
    add_activations(values, path, name="planted", data=corpus)
    path.with_suffix(".done").touch()
    return path


def _random_corpus(n_words: int, n_kept: int) -> Corpus:
    """Make texts of equal length. `genre` picks `n_kept` words by their texts, and `marked` picks them singly."""
    random = np.random.default_rng(0)
    n_texts = n_words // _WORDS_PER_TEXT
    one_in = n_words // n_kept
    vocabulary = np.array([f"{number:0{_LETTERS_PER_WORD}x}" for number in range(_VOCABULARY)], object)
    forms = random.integers(_VOCABULARY, size=n_words, dtype=np.int32)
    texts = {
        "text": [" ".join(vocabulary[of_text]) for of_text in forms.reshape(n_texts, -1)],
        "split": pd.Categorical([""] * n_texts),
        "genre": pd.Categorical(np.where(np.arange(n_texts) % one_in, "usual", "rare")),
    }
    starts = np.tile(np.arange(_WORDS_PER_TEXT, dtype=np.int32) * (_LETTERS_PER_WORD + 1), n_texts)
    words = {
        "text": np.repeat(np.arange(n_texts, dtype=np.int32), _WORDS_PER_TEXT),
        "start": starts,
        "end": starts + _LETTERS_PER_WORD,
        "form": pd.Categorical.from_codes(forms, vocabulary.tolist()),
        "upos": pd.Categorical.from_codes(random.integers(len(_TAGS), size=len(forms), dtype=np.int8), _TAGS),
        "marked": np.arange(n_words) % one_in == 0,
    }
    return Corpus("random", pd.DataFrame(texts), pd.DataFrame(words))
