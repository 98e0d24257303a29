"""Prints results, the hits of a search and the description of a store, as tables in the terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from actstore.figures.listing import Listing
from actstore.figures.score_listings import further_listings, summary_listing
from actstore.messages import format_bytes
from actstore.options import format_numbers
from actstore.query.searching.contexts import in_context
from actstore.registry import analysis_named
from actstore.results import Results
from actstore.results.audit import audit_lines
from actstore.results.naming import named_runs

if TYPE_CHECKING:
    from actstore.probes.searching import SearchQuery

_MOST_CURVES_PRINTED = 12
_LABELS_SHOWN = 4


def print_listings(listings: Iterable[Listing]) -> None:
    """Print each listing that has rows, with its title and caption, and with numbers aligned on the right."""
    # Never narrowed for a pipe, and wrapped rather than cut in a terminal: a cut number is a wrong one.
    console = Console(width=None if sys.stdout.isatty() else 10_000, highlight=False)
    for listing in listings:
        if not len(listing.table):
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name, cells in listing.table.items():
            is_number = cells.astype(str).str.fullmatch(r"[-–0-9.,/*% ]*( to [-0-9.]+)?").all()
            table.add_column(Text(str(name)), justify="right" if is_number else "left", overflow="fold")
        for row in listing.table.itertuples(index=False):
            table.add_row(*(Text(str(cell)) for cell in row))
        console.print(Text(listing.title, style="bold"), table, sep="")
        console.print(Text(f"{listing.caption}\n" if listing.caption else "", style="dim"))


def print_results(results: Results) -> None:
    """Print the tables of each run, and then the audit. A run with many curves gets only their summary."""
    for run, entry in results.runs.items():
        analysis = analysis_named(entry["analysis"])
        rows = results.table(analysis.table, run=run)
        if not len(rows):
            continue
        listings = list(analysis.listings(rows))
        if analysis.table == "scores":
            curves = listings if len(listings) <= _MOST_CURVES_PRINTED else []
            listings = [*curves, *further_listings(results, run), summary_listing(results.table("summary", run=run))]
        print_listings(listings)
        print(f"Run {named_runs(results.runs, [run])[0]}\n")
    lines = [line for line, _ in audit_lines(results.audit)]
    if lines:
        print("Audit", *lines, "", sep="\n")


def print_found(query: "SearchQuery", found: pd.DataFrame) -> None:
    """Print the hits of a search, in a table for each direction and each end of it, with their contexts."""
    search = query.search
    options = search.options
    place = f"{search.plan.label} {options.component} layer {search.features.layer}"
    caption = f"Where {options.where}." if options.where else ""
    if query.itself is not None:  # the search is for the neighbours of this stored item
        contexts = in_context(search.source, search.plan, search.unit, np.array([query.itself]))
        caption += " Like: " + contexts["context"][0]
    for (name, side), rows in found.groupby(["query", "side"], sort=False):
        cells = {"score": rows["score"].map("{:.4f}".format), "token": rows["token"], "text": rows["text"]}
        cells["context"] = rows["context"].str.replace(r"[\s\x00-\x1f]+", " ", regex=True)
        heading = f"{side.capitalize()} of" if query.itself is None else "Neighbours of"
        title = f"{heading} {name} in {place}, by {options.by}"
        print_listings([Listing(title, caption.strip(), pd.DataFrame(cells))])


def print_info(info: dict[str, Any]) -> None:
    """Print a store's description, as `Store.info` gives it."""
    print_listings(_info_listings(info))


def _info_listings(info: dict[str, Any]) -> Iterator[Listing]:
    """Yield the tables that describe a store: its corpus, its tasks, and each of its models."""
    corpus = info["corpus"]
    lengths = corpus["words_per_text"]
    facts = {
        "texts": f"{corpus['texts']:,}: {_format_counts(corpus['splits'])}".removesuffix(": "),
        "added as": " + ".join(f"{count:,}" for count in corpus["additions"]) if len(corpus["additions"]) > 1 else "",
        "words": f"{corpus['words']:,} (per text: {_format_spread(lengths)})",
        "word columns": ", ".join(corpus["word_columns"]),
        "text columns": ", ".join(corpus["text_columns"]),
    }
    yield _facts_listing(f"{info['store']} (format {info['format_version']})", "corpus", corpus["name"], facts)
    tasks = [
        {
            "task": name,
            "shape": task["shape"],
            "examples": f"{task['examples']:,}",
            "splits": _format_counts(task["splits"]),
            "labels": "a number" if task["kind"] == "number" else f"{task['n_labels']:,}",
            "most frequent": _format_counts(dict(list(task["labels"].items())[:_LABELS_SHOWN])),
        }
        for name, task in info["tasks"].items()
    ]
    yield Listing("Tasks", "", pd.DataFrame(tasks))
    for label, model in info["models"].items():
        yield _facts_listing(label, "from", str(model["provenance"]["model"] or "an array"), _model_facts(model))


def _model_facts(model: dict[str, Any]) -> dict[str, str]:
    """Return the lines that describe a stored model, by their headings. A line that does not apply is empty."""
    recipe = model["recipe"]
    provenance = model["provenance"]
    tokens_per_word = model["tokens_per_word"]
    if model["complete"]:
        state = "complete"
    elif model.get("texts_lacking"):
        state = f"LACKS the last {model['texts_lacking']:,} texts"
    else:
        state = f"UNFINISHED: {model['partitions_done']:,} of {model['partitions']:,} partitions"
    settings = [
        f"{name.replace('_', '-')} {value}".removesuffix(" True")
        for name, value in recipe.items()
        if value and name != "where"
    ]
    edits = [
        f"{edit['kind']} at {edit['component']} {format_numbers(edit['layers'])}"
        for edit in provenance.get("edits", ())
    ]
    facts = {
        "commit": provenance.get("commit") or "",
        "adapter": provenance.get("adapter") or "",
        "edits": "; ".join(edits),
        "quantised": provenance.get("quantisation") or "",
        "state": f"{state}, {model['rows']:,} rows, {format_bytes(model['bytes'])}",
        "settings": ", ".join(settings),
        "extracted where": recipe["where"] or "",
        "tokens": f"{model['tokens']:,} (per word: {_format_spread(tokens_per_word)}; "
        f"{tokens_per_word['share_split']:.1%} of words have several, and {model['words_without_token']:,} have none)",
    }
    for name, component in model["components"].items():
        facts[name] = _describe_component(component)
    return facts


def _describe_component(component: dict[str, Any]) -> str:
    """Describe a stored component in one line: its layers, its width, how it is stored and what it means."""
    heads = f" in {component['heads']} heads" if component["heads"] else ""
    shape = f"layers {format_numbers(component['layers'])}, width {component['width']:,}{heads}"
    stored = f"sparse {component['dtype']}" if component.get("sparse") else component["dtype"]
    errors = component.get("error")
    if errors:
        stored += f" (a row is off by {min(errors.values()):.2%} to {max(errors.values()):.2%}, by layer)"
    return f"{shape}, {stored}: {component['meaning']}"


def _facts_listing(title: str, heading: str, value: str, facts: dict[str, str]) -> Listing:
    """Return a two-column table of the facts that are not empty. Its header, `heading` and `value`, is one more."""
    return Listing(title, "", pd.DataFrame([item for item in facts.items() if item[1]], columns=[heading, value]))


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name[:24]} ({count:,})" for name, count in counts.items())


def _format_spread(counts: dict[str, float]) -> str:
    return f"mean {counts['mean']:.2f}, median {counts['median']:g}, {counts['min']} to {counts['max']}"
