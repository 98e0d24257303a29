"""Lists every command, in the groups that `actstore --help` shows. A command is built only when it is run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from actstore.cli import analyses, demo, search, stores
from actstore.cli.flags import Command
from actstore.registry import ANALYSES


class Entry(NamedTuple):
    """A function that builds a command, and the line that `--help` shows for that command."""

    build: Callable[[], Command]
    summary: str


_STORE_ANALYSES = {
    name: Entry(partial(analyses.store_analysis, name), listed.summary)
    for name, listed in ANALYSES.items()
    if listed.reads_store
}
GROUPS = {
    "Getting started": {
        "demo": Entry(lambda: demo.demo, "Run a small study of GPT-2 on the bundled sample, and write its report."),
        "doctor": Entry(stores.doctor, "Say what will run where, and what to install for a GPU that cannot be used."),
        "models": Entry(lambda: stores.models, "List the short model names. Any Hub id or local folder works too."),
    },
    "Making and keeping a store": {
        "extract": Entry(stores.extract, "Run a model over a corpus and store its activations."),
        "generate": Entry(stores.generate, "Have a model reply to prompts, and store both with their activations."),
        "encode": Entry(lambda: stores.encode, "Store the features that a trained autoencoder gives for a layer."),
        "annotate": Entry(stores.annotate, "Add labels for texts that a store holds, without running a model."),
        "copy": Entry(stores.copy, "Write a store from part of one, or join several, without running a model."),
        "info": Entry(lambda: stores.info, "Describe a store's corpus, tasks and models."),
        "verify": Entry(lambda: stores.verify, "Check every file of a store against its checksums."),
        "remove": Entry(lambda: stores.remove, "Delete one model's activations from a store."),
    },
    "Analysing": {
        **_STORE_ANALYSES,
        "analogies": Entry(analyses.analogies, ANALYSES["analogies"].summary),
        "study": Entry(analyses.study, "Run corpora x models x analyses from one file, to one report."),
    },
    "Asking what the model uses": {
        "intervene": Entry(analyses.intervene, ANALYSES["intervene"].summary),
        "patch": Entry(analyses.patch, ANALYSES["patch"].summary),
    },
    "Using and sharing": {
        "score": Entry(analyses.score, "Apply a saved probe to new text, or to a store."),
        "search": Entry(
            search.search, "Find the top and bottom contexts of a probe or a dimension, or a token's neighbours."
        ),
        "report": Entry(
            lambda: analyses.report, "Write report.html with the error analysis, and its figures as PDF and PNG."
        ),
        "query": Entry(
            stores.query, "Write a selection to a file, as (model, layer, token, dim) float32, or the texts."
        ),
        "serve": Entry(lambda: stores.serve, "Serve a store, read-only, with an explorer for the browser."),
    },
}
COMMANDS = {name: entry for entries in GROUPS.values() for name, entry in entries.items()}
