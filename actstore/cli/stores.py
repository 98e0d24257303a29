"""The commands that make, inspect and change stores. `commands.py` lists them.

A function that returns a `Command` builds one whose flags come from classes of settings. The others are commands.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from actstore.cli.flags import AsJson, Command, Data, ModelName, MoreData, StoreArgument, all_data, option, with_flags
from actstore.cli.help import WHICH_ACTIVATIONS
from actstore.messages import ActstoreError, format_bytes
from actstore.options import parse_size
from actstore.points import DEFAULT_COMPONENT

_LIMITS = "Limits on requests"


def doctor() -> Command:
    """Build `actstore doctor`, which says what will run where, and exits with status 1 if it finds a problem."""
    from actstore.compute.doctor import describe, examine
    from actstore.compute.placement import Placement

    def command(as_json: AsJson = False, **placement: Any) -> None:
        findings = examine(placement.get("gpus"))
        print(json.dumps(findings, indent=1) if as_json else describe(findings))
        if not findings["ok"]:
            raise typer.Exit(1)

    return with_flags(command, Placement, ["gpus"])


def extract() -> Command:
    """Build `actstore extract`, which stores a model's activations or, with `--dry-run`, estimates the cost."""
    from actstore.extract.run import DEFAULT_STORE, estimate_extraction, extract_activations
    from actstore.extract.settings import ExtractSettings

    def command(
        model: ModelName,
        data: Data = None,
        more_data: MoreData = None,
        store: Annotated[str, typer.Option(help="The store's path or fsspec URL.", metavar="PATH")] = DEFAULT_STORE,
        dry_run: Annotated[
            bool, option("Print the cost and the first text as read, and stop.", None, "--dry-run")
        ] = False,
        **settings: Any,
    ) -> None:
        if dry_run:
            estimate = estimate_extraction(model, all_data(data, more_data), store, **settings)
            print(f"{', '.join(estimate.labels)}: {estimate}.\n{estimate.preview}")
        else:
            labels = extract_activations(model, all_data(data, more_data), store, **settings).models
            print(f"{store} holds {', '.join(labels)}.")

    return with_flags(command, ExtractSettings)


def generate() -> Command:
    """Build `actstore generate`, which stores a model's replies or, with `--dry-run`, estimates the cost."""
    from actstore.extract.run import DEFAULT_STORE
    from actstore.workflows.generation import estimate_generation, generate
    from actstore.workflows.generation_settings import GenerateSettings

    def command(
        model: ModelName,
        data: Annotated[list[str], option("Texts to continue, or chats to answer; repeatable.", "[SPLIT=]FILE")],
        more_data: MoreData = None,
        store: Annotated[str, typer.Option(help="The store's path or fsspec URL.", metavar="PATH")] = DEFAULT_STORE,
        dry_run: Annotated[
            bool, option("Print the most it can cost and the first prompt, and stop.", None, "--dry-run")
        ] = False,
        **settings: Any,
    ) -> None:
        if dry_run:
            estimate = estimate_generation(model, all_data(data, more_data), store, **settings)
            print(f"{', '.join(estimate.labels)}: {estimate}.\n{estimate.preview}")
        else:
            count = len(generate(model, all_data(data, more_data), store, **settings).texts)
            print(f"{store} holds {count:,} replies. To read or label them: actstore query {store} --out replies.csv")

    return with_flags(command, GenerateSettings, leave_out=("spacing", "context", "backend"))


def encode(
    store: StoreArgument,
    sae: Annotated[
        str, option("A folder of SAELens or sparsify, RELEASE/ID, or OWNER/REPOSITORY/FOLDER.", "FOLDER|HUB_ID")
    ],
    name: Annotated[str, option("The label to store the features under.", "LABEL")],
    model: Annotated[str | None, option("The stored model, if the autoencoder may suit several.", "LABEL")] = None,
    component: Annotated[str | None, option("What to encode. Default: from its hook name.", "NAME")] = None,
    layer: Annotated[int | None, option("The layer to encode. Default: from its hook name.", "N")] = None,
    any_model: Annotated[bool, option("Allow another model than the one it names.", None, "--any-model")] = False,
    gpus: Annotated[str | None, option("A GPU's number, or none. Default: one GPU, if one works.", "N|none")] = None,
) -> None:
    """Store an autoencoder's features, and print what they are."""
    from actstore import workflows

    opened = workflows.encode(
        store, sae, name=name, model=model, component=component, layer=layer, any_model=any_model, gpus=gpus
    )
    (features,) = opened.info()["models"][name]["components"].values()
    print(f"{store} holds {name}: {features['meaning']}.")


def models() -> None:
    """Print each short model name with its Hub id."""
    from actstore.models.finding.names import SHORT_NAMES

    print("\n".join(f"{name:<24}{repository}" for name, repository in SHORT_NAMES.items()))


def info(store: StoreArgument, as_json: AsJson = False) -> None:
    """Print a description of a store, as tables or as JSON."""
    from actstore.query import open_store
    from actstore.report.terminal import print_info

    description = open_store(store).info()
    if as_json:
        print(json.dumps(description, indent=1))
    else:
        print_info(description)


def verify(
    store: StoreArgument,
    repair: Annotated[
        bool, option("Mark what is damaged, so that extract computes it again.", None, "--repair")
    ] = False,
) -> None:
    """Check a store. If it is damaged or unfinished, print the problems and fail with advice."""
    from actstore.store import verify_store

    found = verify_store(store, repair=repair)
    if not found.ok:
        print("\n".join(found.problems))
        advice = "Run" if repair else f"Run `actstore verify {store} --repair` if any file is damaged, then"
        raise ActstoreError(f"{store} is not whole. {advice} the extract command again.")
    print(f"{store} is whole: {found.shards:,} shards, {format_bytes(found.bytes)}.")


def remove(store: StoreArgument, model: Annotated[str, option("The model's label.", "LABEL")]) -> None:
    """Delete one model from a store."""
    from actstore.store import remove_model

    remove_model(store, model)
    print(f"Removed {model} from {store}.")


def annotate() -> Command:
    """Build `actstore annotate`, which adds labels to the texts of a store."""
    from actstore.corpus.settings import FileSettings
    from actstore.store import annotate

    def command(
        store: StoreArgument,
        data: Annotated[list[str], option("A file or folder; repeatable.", "FILE")],
        more_data: MoreData = None,
        replace: Annotated[bool, option("Replace stored values that differ.", None, "--replace")] = False,
        **settings: Any,
    ) -> None:
        annotate(store, all_data(data, more_data), replace=replace, **settings)
        print(f"`actstore info {store}` lists the tasks that it can now answer.")

    return with_flags(command, FileSettings)


def copy() -> Command:
    """Build `actstore copy`, which writes a new store from one or more others."""
    from actstore.query import copy_store
    from actstore.query.copying.settings import CopySettings

    def command(
        stores: Annotated[list[str], typer.Argument(metavar="STORE...", help="The path or URL of each store to copy.")],
        out: Annotated[str, option("The new store's path or fsspec URL.", "STORE")],
        **settings: Any,
    ) -> None:
        labels = copy_store(stores, out, **settings).models
        print(f"{out} holds {', '.join(labels)}.")

    return with_flags(command, CopySettings, leave_out=["gpus"])


def query() -> Command:
    """Build `actstore query`, which writes selected activations to a file, or the texts if `--out` is a text format."""
    from actstore.probes.settings import Selection
    from actstore.query import export, open_store
    from actstore.query.store import source_of
    from actstore.query.texts import TEXT_ENDINGS, export_texts
    from actstore.results.folder import require_no_result_at

    def command(
        store: StoreArgument,
        out: Annotated[
            str,
            option("A .npy, .safetensors, .parquet or .zarr; or for the texts alone, .csv, .tsv or .jsonl.", "FILE"),
        ],
        component: Annotated[
            str | None, option("A stored component. Default: resid.", "NAME", group=WHICH_ACTIVATIONS)
        ] = None,
        heads: Annotated[
            str | None, option("For attn: some heads side by side, or their mean.", "0,3|mean", group=WHICH_ACTIVATIONS)
        ] = None,
        unit: Annotated[
            str | None,
            option(
                "What each row stands for. Default: word, or text where only that is stored.",
                "subword|word|text",
                group=WHICH_ACTIVATIONS,
            ),
        ] = None,
        pool: Annotated[
            str | None,
            option(
                "How tokens are pooled into a word or text. Default: last.",
                "last|first|mean|max|sum",
                group=WHICH_ACTIVATIONS,
            ),
        ] = None,
        join: Annotated[
            str,
            typer.Option(
                help="Where models differ in shape, outer pads them with NaN.",
                metavar="exact|outer",
                rich_help_panel=WHICH_ACTIVATIONS,
            ),
        ] = "exact",
        **settings: Any,
    ) -> None:
        require_no_result_at(out)
        if Path(out).suffix.lower() in TEXT_ENDINGS:
            n_texts = export_texts(source_of(store), Path(out), settings.get("where"))
            print(f"Wrote {n_texts:,} texts to {out}.")
            return
        selection = open_store(store).select(
            component=component or DEFAULT_COMPONENT, heads=heads, unit=unit, pool=pool, join=join, **settings
        )
        paths = export(selection, out)
        print(f"Wrote {dict(selection.sizes)} to {' and '.join(map(str, paths))}.")

    return with_flags(command, Selection, ("model", "layers", "where"))


def serve(
    store: StoreArgument,
    results: Annotated[str | None, option("A results folder to serve too.", "DIR")] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs ACTSTORE_TOKEN.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on. 0 takes any free one.", metavar="N")] = 8000,
    max_reply: Annotated[
        str,
        typer.Option(help="The largest slice of activations in one reply.", metavar="SIZE", rich_help_panel=_LIMITS),
    ] = "16GB",
    max_requests: Annotated[
        int, typer.Option(help="The most requests for data at once.", metavar="N", min=1, rich_help_panel=_LIMITS)
    ] = 128,
    max_search: Annotated[
        str, typer.Option(help="The largest layer that is searched.", metavar="SIZE", rich_help_panel=_LIMITS)
    ] = "64GB",
) -> None:
    """Serve a store over HTTP until the process is interrupted."""
    from actstore.service import Limits, serve

    limits = Limits(parse_size("--max-reply", max_reply), max_requests, parse_size("--max-search", max_search))
    serve(store, results, host=host, port=port, limits=limits)
