"""The command that searches a store."""

from pathlib import Path
from typing import Annotated, Any

from actstore.cli.flags import Choice, Command, StoreArgument, option, with_flags
from actstore.messages import ActstoreError, require_choice

_MOST_QUERIES_PRINTED = 20


def search() -> Command:
    from actstore.probes.settings import Selection

    def command(
        store: StoreArgument,
        results: Annotated[str | None, option("Search along a probe that this folder holds.", "DIR")] = None,
        task: Choice = None,
        like: Annotated[str | None, option("Find the neighbours of this token number, or word.", "TOKEN")] = None,
        dim: Annotated[int | None, option("Search along this one dimension.", "N")] = None,
        top: Annotated[int, option("How many rows at each end.", "N", min=1)] = 20,
        by: Annotated[str | None, option("Default: cosine for --like, and otherwise dot.", "dot|cosine")] = None,
        label: Annotated[str | None, option("Default: the positive class, or else each.", "LABEL")] = None,
        model: Choice = None,
        layers: Annotated[
            str | None, option("One layer. Default for a probe: its best.", "N", "--layers", "--layer")
        ] = None,
        component: Annotated[str | None, option("A stored component. Default: resid.", "NAME")] = None,
        heads: Annotated[str | None, option("For attn: some heads side by side, or their mean.", "0,3|mean")] = None,
        unit: Annotated[str | None, option("Default: word, or the probe's own.", "subword|word|text")] = None,
        probe: Choice = None,
        run: Choice = None,
        seed: Choice = None,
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

        if sum(given is not None for given in (results, like, dim)) != 1:
            raise ActstoreError("Say what to search for, with one of --results, --like and --dim.")
        if results is None and any(given is not None for given in (task, label, probe, run, seed)):
            raise ActstoreError("--task, --label, --probe, --run and --seed choose a probe, so they need --results.")
        if out:
            require_no_result_at(out)
            require_choice("file ending", Path(out).suffix.lower(), (*TEXT_ENDINGS, ".parquet"))
        source, by = source_of(store), by or ("dot" if like is None else "cosine")
        pool, where = settings.pop("pool", None), settings.pop("where", None)
        question = SearchOptions(model, component or "resid", layers, heads, unit, pool, where, top, by, "both")
        if results is not None:
            which = {"task": task, "probe": probe, "model": model, "component": component, "head": heads}
            sought = SearchQuery.probe(
                source, question, load_probe(results, layers or "best", **which, run=run, seed=seed), label
            )
        elif like is not None:
            sought = SearchQuery.neighbours(source, question, like)
        else:
            sought = SearchQuery.dimension(source, question, dim or 0)
        if len(sought.names) > _MOST_QUERIES_PRINTED and not out:
            raise ActstoreError(f"This probe has {len(sought.names):,} labels. Name one with --label, or give --out.")
        found = sought.finished(sought.search.along(sought.directions, **settings))
        if len(sought.names) <= _MOST_QUERIES_PRINTED:
            print_found(sought, found)
        if out:
            write_table(found, Path(out))
            print(f"Wrote {len(found):,} rows to {out}.")

    return with_flags(command, Selection, ("where", "pool", "workers", "gpus", "scheduler"))
