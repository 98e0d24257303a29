"""Commands that make, inspect and change stores."""

import json
from collections.abc import Callable
from typing import Annotated

import typer

from actstore.cli import options as o
from actstore.cli.options import given, option
from actstore.messages import ActstoreError, format_bytes
from actstore.options import parse_size


def extract(
    model: o.ModelName,
    data: o.Data = None,
    more_data: o.MoreData = None,
    store: Annotated[str, typer.Option(help="A path or fsspec URL.", metavar="PATH")] = "activations.zarr",
    components: Annotated[list[str] | None, option("resid (default), attn, attn_out, mlp_out.", "A,B")] = None,
    layers: o.Layers = None,
    revisions: Annotated[list[str] | None, option("Hub revisions or checkpoint folders, or patterns.", "A,B")] = None,
    random_init: Annotated[bool | None, option("Use untrained weights.", None, "--random-init")] = None,
    name: Annotated[str | None, option("The model's label in the store.", "LABEL")] = None,
    unit: Annotated[str | None, option("word and text pool before writing.", "subword|word|text")] = None,
    pool: Annotated[str | None, option("For word and text. Default: last.", "last|first|mean|max")] = None,
    where: Annotated[str | None, option("Store only the rows that pass this filter.", "EXPR")] = None,
    spacing: Annotated[str | None, option("words puts a space before every word.", "natural|words")] = None,
    bos: Annotated[bool | None, option("Start each text with a BOS token if it has none.", None, "--bos")] = None,
    final_norm: Annotated[
        bool | None, option("Take the last layer after the final norm.", None, "--final-norm")
    ] = None,
    context: Annotated[str | None, option("What the model reads at once.", "text|document")] = None,
    max_length: Annotated[int | None, option("Read longer texts in windows of so many tokens.", "N")] = None,
    dtype: Annotated[str | None, option("How values are stored.", "auto|float32|float16")] = None,
    compute_dtype: Annotated[str | None, option("auto, float32, bfloat16 or float16.", "DTYPE")] = None,
    backend: Annotated[str | None, option("hf (default), transformer-lens or nnsight.", "NAME")] = None,
    batch_tokens: Annotated[int | None, option("Tokens per forward pass.", "N")] = None,
    max_memory: o.MaxMemory = None,
    partition_rows: Annotated[int | None, option("Rows per partition, a power of two.", "N")] = None,
    limit: Annotated[int | None, option("Use only this many texts.", "TEXTS")] = None,
    dry_run: Annotated[bool, option("Print tokens, disk and memory, and stop.", None, "--dry-run")] = False,
    trust_remote_code: o.TrustRemoteCode = None,
    delete_downloads: Annotated[
        bool | None, option("Delete each download after use.", None, "--delete-downloads")
    ] = None,
    format: o.Format = None,
    encoding: o.Encoding = None,
    text_column: o.TextColumn = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Run a model over a corpus and store its activations."""
    settings = given(locals(), "model", "data", "more_data", "store", "dry_run")
    from actstore.extract.run import estimate_extraction, extract_activations

    if dry_run:
        estimate = estimate_extraction(model, o.all_data(data, more_data), store, **settings)
        print(f"{', '.join(estimate.labels)}: {estimate}.")
    else:
        labels = extract_activations(model, o.all_data(data, more_data), store, **settings).models
        print(f"{store} holds {', '.join(labels)}.")


def models() -> None:
    """List the short model names. Any Hub id or local folder works too."""
    from actstore.models.names import SHORT_NAMES

    print("\n".join(f"{name:<24}{repository}" for name, repository in SHORT_NAMES.items()))


def info(store: o.StoreArgument, as_json: Annotated[bool, option("Print JSON.", None, "--json")] = False) -> None:
    """Describe a store's corpus, tasks and models."""
    from actstore.query import open_store
    from actstore.report.terminal import print_info

    description = open_store(store).info()
    if as_json:
        print(json.dumps(description, indent=1))
    else:
        print_info(description)


def verify(
    store: o.StoreArgument,
    repair: Annotated[bool, option("Mark what is damaged, for extract to redo.", None, "--repair")] = False,
) -> None:
    """Check every file of a store against its checksums."""
    from actstore.store import verify_store

    found = verify_store(store, repair=repair)
    if not found.ok:
        print("\n".join(found.problems))
        advice = "Run" if repair else f"Run `actstore verify {store} --repair` if any file is damaged, then"
        raise ActstoreError(f"{store} is not whole. {advice} the extract command again.")
    print(f"{store} is whole: {found.shards:,} shards, {format_bytes(found.bytes)}.")


def remove(store: o.StoreArgument, model: Annotated[str, option("The model's label.", "LABEL")]) -> None:
    """Delete one model's activations from a store."""
    from actstore.store import remove_model

    remove_model(store, model)
    print(f"Removed {model} from {store}.")


def annotate(
    store: o.StoreArgument,
    data: Annotated[list[str], option("A file or folder; repeatable.", "FILE")],
    more_data: o.MoreData = None,
    replace: Annotated[bool | None, option("Take new values over stored ones.", None, "--replace")] = None,
    format: o.Format = None,
    encoding: o.Encoding = None,
    text_column: o.TextColumn = None,
) -> None:
    """Add labels for texts that a store holds, without running a model."""
    settings = given(locals(), "data", "more_data")
    from actstore.store import annotate

    annotate(data=o.all_data(data, more_data), **settings)
    print(f"`actstore info {store}` lists the tasks that it can now answer.")


def query(
    store: o.StoreArgument,
    out: Annotated[str, option("A .npy, .safetensors, .parquet or .zarr.", "FILE")],
    model: o.Models = None,
    component: Annotated[str | None, option("Default: resid.", "NAME")] = None,
    layers: o.Layers = None,
    heads: Annotated[str | None, option("For attn: some heads side by side, or their mean.", "0,3|mean")] = None,
    where: o.Where = None,
    unit: Annotated[
        str | None, option("Default: word, or text where only that is stored.", "subword|word|text")
    ] = None,
    pool: Annotated[str | None, option("Default: last.", "last|first|mean|max")] = None,
    join: Annotated[str | None, option("outer pads models of unequal shape with NaN.", "exact|outer")] = None,
) -> None:
    """Write a selection to a file, as (model, layer, token, dim) float32."""
    settings = given(locals(), "store", "out")
    from actstore.query import export, open_store

    selection = open_store(store).select(**settings)
    print(f"Wrote {dict(selection.sizes)} to {' and '.join(map(str, export(selection, out)))}.")


def serve(
    store: o.StoreArgument,
    results: Annotated[str | None, option("A results folder to serve too.", "DIR")] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs ACTSTORE_TOKEN.", metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free one.", metavar="N")] = 8000,
    max_reply: Annotated[str, typer.Option(help="The largest slice.", metavar="SIZE")] = "16GB",
    max_requests: Annotated[int, typer.Option(help="Requests for data at once.", metavar="N", min=1)] = 128,
) -> None:
    """Serve a store, read-only, with an explorer for the browser."""
    from actstore.service import Limits, serve

    serve(store, results, host=host, port=port, limits=Limits(parse_size("--max-reply", max_reply), max_requests))


def doctor(gpus: o.Gpus = None, as_json: Annotated[bool, option("Print JSON.", None, "--json")] = False) -> None:
    """Say what will run where on this machine, and what to install for a GPU that cannot be used."""
    from actstore.compute.doctor import describe, examine

    findings = examine(gpus)
    print(json.dumps(findings, indent=1) if as_json else describe(findings))
    if not findings["ok"]:
        raise typer.Exit(1)


COMMANDS: list[Callable[..., None]] = [doctor, extract, models, info, annotate, verify, remove, query, serve]
