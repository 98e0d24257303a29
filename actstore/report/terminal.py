"""Prints results and store descriptions."""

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
    for run, entry in results.runs.items():
        analysis = analysis_named(entry["analysis"])
        if not len(rows := results.table(analysis.table, run=run)):
            continue
        listings = list(analysis.listings(rows))
        if analysis.table == "scores":
            curves = listings if len(listings) <= _MOST_CURVES_PRINTED else []
            listings = [*curves, *further_listings(results, run), summary_listing(results.table("summary", run=run))]
        print_listings(listings)
        print(f"Run {named_runs(results.runs, [run])[0]}\n")
    if lines := [line for _, line, _ in audit_lines(results.audit)]:
        print("Audit", *lines, "", sep="\n")


def print_found(sought: "SearchQuery", found: pd.DataFrame) -> None:
    search = sought.search
    place = f"{search.plan.label} {search.question.component} layer {search.features.layer}"
    caption = f"Where {search.question.where}." if search.question.where else ""
    if sought.itself is not None:
        caption += (
            " Like: " + in_context(search.source, search.plan, search.unit, np.array([sought.itself]))["context"][0]
        )
    for (query, side), rows in found.groupby(["query", "side"], sort=False):
        cells = {"score": rows["score"].map("{:.4f}".format), "token": rows["token"], "text": rows["text"]}
        cells["context"] = rows["context"].str.replace(r"[\s\x00-\x1f]+", " ", regex=True)
        what = f"{side.capitalize()} of" if sought.itself is None else "Neighbours of"
        print_listings(
            [Listing(f"{what} {query} in {place}, by {search.question.by}", caption.strip(), pd.DataFrame(cells))]
        )


def print_info(info: dict[str, Any]) -> None:
    print_listings(_info_listings(info))


def _info_listings(info: dict[str, Any]) -> Iterator[Listing]:
    corpus = info["corpus"]
    lengths = corpus["words_per_text"]
    facts = {
        "texts": f"{corpus['texts']:,}: {_counts(corpus['splits'])}".removesuffix(": "),
        "added as": " + ".join(f"{count:,}" for count in corpus["additions"]) if len(corpus["additions"]) > 1 else "",
        "words": f"{corpus['words']:,} (per text: {_spread(lengths)})",
        "word columns": ", ".join(corpus["word_columns"]),
        "text columns": ", ".join(corpus["text_columns"]),
    }
    yield _facts(f"{info['store']} (format {info['format_version']})", "corpus", corpus["name"], facts)
    tasks = [
        {
            "task": name,
            "shape": task["shape"],
            "examples": f"{task['examples']:,}",
            "splits": _counts(task["splits"]),
            "labels": "a number" if task["kind"] == "number" else f"{task['n_labels']:,}",
            "most frequent": _counts(dict(list(task["labels"].items())[:_LABELS_SHOWN])),
        }
        for name, task in info["tasks"].items()
    ]
    yield Listing("Tasks", "", pd.DataFrame(tasks))
    for label, model in info["models"].items():
        yield _facts(label, "from", str(model["provenance"]["model"] or "an array"), _model_facts(model))


def _model_facts(model: dict[str, Any]) -> dict[str, str]:
    recipe, words = model["recipe"], model["tokens_per_word"]
    state = f"UNFINISHED: {model['partitions_done']:,} of {model['partitions']:,} partitions"
    if model.get("texts_lacking"):
        state = f"LACKS the last {model['texts_lacking']:,} texts"
    settings = (
        f"{name.replace('_', '-')} {value}".removesuffix(" True")
        for name, value in recipe.items()
        if value and name != "where"
    )
    facts = {
        "commit": model["provenance"].get("commit") or "",
        "adapter": model["provenance"].get("adapter") or "",
        "edits": "; ".join(
            f"{e['kind']} at {e['component']} {format_numbers(e['layers'])}"
            for e in model["provenance"].get("edits", ())
        ),
        "quantised": model["provenance"].get("quantisation") or "",
        "state": ("complete" if model["complete"] else state)
        + f", {model['rows']:,} rows, {format_bytes(model['bytes'])}",
        "settings": ", ".join(settings),
        "extracted where": recipe["where"] or "",
        "tokens": f"{model['tokens']:,} (per word: {_spread(words)}; "
        f"{words['share_split']:.1%} of words have several, and {model['words_without_token']:,} have none)",
    }
    for name, component in model["components"].items():
        heads = f" in {component['heads']} heads" if component["heads"] else ""
        shape = f"layers {format_numbers(component['layers'])}, width {component['width']:,}{heads}"
        stored = f"sparse {component['dtype']}" if component.get("sparse") else component["dtype"]
        if errors := component.get("error"):
            stored += f" (a row is off by {min(errors.values()):.2%} to {max(errors.values()):.2%}, by layer)"
        facts[name] = f"{shape}, {stored}: {component['meaning']}"
    return facts


def _facts(title: str, heading: str, value: str, facts: dict[str, str]) -> Listing:
    return Listing(title, "", pd.DataFrame([item for item in facts.items() if item[1]], columns=[heading, value]))


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name[:24]} ({count:,})" for name, count in counts.items())


def _spread(counts: dict[str, float]) -> str:
    return f"mean {counts['mean']:.2f}, median {counts['median']:g}, {counts['min']} to {counts['max']}"
