"""The command that searches a store: along a saved probe, along one dimension, or for a token's neighbours."""

from pathlib import Path
from typing import Annotated, Any

from actstore.cli.flags import Command, ProbeKind, ProbeRun, ProbeSeed, ProbeTask, StoreArgument, option, with_flags
from actstore.cli.help import WHICH_ACTIVATIONS, WHICH_PROBE
from actstore.messages import ActstoreError, require_choice
from actstore.points import DEFAULT_COMPONENT

_MOST_QUERIES_PRINTED = 20


def search() -> Command:
    """Build `actstore search`, which prints the rows that score highest and lowest, and can write them to a file."""
    from actstore.probes.settings import Selection

    def command(
        store: StoreArgument,
        results: Annotated[str | None, option("Search along a probe that this folder holds.", "DIR")] = None,
        task: ProbeTask = None,
        like: Annotated[str | None, option("Find the neighbours of this token number, or word.", "TOKEN")] = None,
        dim: Annotated[int | None, option("Search along this one dimension.", "N")] = None,
        top: Annotated[int, option("How many of the highest and of the lowest rows to find.", "N", min=1)] = 20,
        by: Annotated[
            str | None, option("How rows are scored. Default: cosine for --like, and otherwise dot.", "dot|cosine")
        ] = None,
        label: Annotated[
            str | None,
            option("The class to search for. Default: the positive class, or else each.", "LABEL", group=WHICH_PROBE),
        ] = None,
        model: Annotated[
            str | None, option("The stored model to search, if there are several.", "LABEL", group=WHICH_ACTIVATIONS)
        ] = None,
        layers: Annotated[
            str | None,
            option("One layer. Default for a probe: its best.", "N", "--layers", "--layer", group=WHICH_ACTIVATIONS),
        ] = None,
        component: Annotated[
            str | None, option("A stored component. Default: resid.", "NAME", group=WHICH_ACTIVATIONS)
        ] = None,
        heads: Annotated[
            str | None, option("For attn: some heads side by side, or their mean.", "0,3|mean", group=WHICH_ACTIVATIONS)
        ] = None,
        unit: Annotated[
            str | None,
            option(
                "What each row stands for. Default: word, or the probe's own.",
                "subword|word|text",
                group=WHICH_ACTIVATIONS,
            ),
        ] = None,
        probe: ProbeKind = None,
        run: ProbeRun = None,
        seed: ProbeSeed = None,
        out: Annotated[str | None, option("Also write a .csv, .tsv, .jsonl or .parquet.", "FILE")] = None,
        **settings: Any,
    ) -> None:
        from actstore.probes import load_probe
        from actstore.probes.searching import SearchQuery
        from actstore.query.searching.search import SearchOptions
        from actstore.query.store import source_of
        from actstore.query.texts import TEXT_ENDINGS, write_table
        from actstore.report.terminal import print_found
        from actstore.results.folder import require_no_result_at

        targets = [given for given in (results, like, dim) if given is not None]
        if len(targets) != 1:
            raise ActstoreError("Say what to search for, with one of --results, --like and --dim.")
        if results is None and any(given is not None for given in (task, label, probe, run, seed)):
            raise ActstoreError("--task, --label, --probe, --run and --seed choose a probe, so they need --results.")
        if out:
            require_no_result_at(out)
            require_choice("file ending", Path(out).suffix.lower(), (*TEXT_ENDINGS, ".parquet"))
        source = source_of(store)
        if not by:
            by = "dot" if like is None else "cosine"
        pool = settings.pop("pool", None)
        where = settings.pop("where", None)
        options = SearchOptions(
            model, component or DEFAULT_COMPONENT, layers, heads, unit, pool, where, top, by, "both"
        )
        if results is not None:
            which = {"task": task, "probe": probe, "model": model, "component": component, "head": heads}
            saved_probe = load_probe(results, layers or "best", **which, run=run, seed=seed)
            query = SearchQuery.probe(source, options, saved_probe, label)
        elif like is not None:
            query = SearchQuery.neighbours(source, options, like)
        else:
            query = SearchQuery.dimension(source, options, dim or 0)
        if len(query.names) > _MOST_QUERIES_PRINTED and not out:
            raise ActstoreError(f"This probe has {len(query.names):,} labels. Name one with --label, or give --out.")
        found = query.finished(query.search.along(query.directions, **settings))
        if len(query.names) <= _MOST_QUERIES_PRINTED:
            print_found(query, found)
        if out:
            write_table(found, Path(out))
            print(f"Wrote {len(found):,} rows to {out}.")

    return with_flags(command, Selection, ("where", "pool", "workers", "gpus", "scheduler"))
