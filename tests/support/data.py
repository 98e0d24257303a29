"""Small corpora, and stores whose values are chosen by the test."""

import numpy as np
import pandas as pd

from actstore.extract import add_activations


def conllu(*sentences):
    """From sentences whose lines have their first columns only, with `|` between, and `;` before any MISC."""

    def full(line):
        if line.startswith("#"):
            return line
        columns, _, misc = line.partition(";")
        fields = columns.split("|")
        return "\t".join([*fields, *["_"] * (9 - len(fields)), misc or "_"])

    return "".join("\n".join(map(full, lines)) + "\n\n" for lines in sentences)


def text_store(path, values, name="planted", **columns):
    """A store of texts with these (layer, text, dim) values and columns."""
    table = pd.DataFrame({"text": [f"{path.stem} {n}" for n in range(values.shape[-2])], **columns})
    return add_activations(np.asarray(values, np.float32), path, name=name, data=table, unit="text")


def given_splits(count):
    return np.array(["train"] * 6 + ["dev"] * 2 + ["test"] * 2)[np.arange(count) % 10]


def planted_classes(count, width, classes, *, layers=1, noise=1.0, offset=0.0, seed=0):
    """(layer, row, dim) values around a centre per class, and the classes' names."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    values = random.normal(size=(classes, width))[labels] + noise * random.normal(size=(layers, count, width)) + offset
    return values.astype(np.float32), np.array([f"c{label:04}" for label in labels])


def spans_of(corpus, table):
    """Each row's range or ranges as text, then its label."""
    texts, rows = corpus.texts["text"], corpus.spans[table].to_dict("records")
    suffixes = ["", "2"] if "start2" in corpus.spans[table] else [""]
    return [(*(texts[r["text"]][r[f"start{n}"] : r[f"end{n}"]] for n in suffixes), r.get("label")) for r in rows]


def snapshot(folder):
    """Every file's content, without the locks."""
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file() and ".lock" not in str(p)
    }


def token_table(lengths):
    """The columns that windows are made from, for texts of these lengths."""
    text = np.repeat(np.arange(len(lengths)), lengths)
    return pd.DataFrame({"text": text, "token_id": np.arange(len(text)), "special": False})


def assert_same_selection(one, other, atol=1e-4, leave_out=()):
    """The same values, and the same coordinates in the same types."""
    assert set(one.coords) - set(leave_out) == set(other.coords) - set(leave_out)
    for name in set(one.coords) - set(leave_out):
        assert one[name].dtype == other[name].dtype, name
        np.testing.assert_array_equal(one[name].values, other[name].values, name)
    np.testing.assert_allclose(one.values, other.values, atol=atol)
