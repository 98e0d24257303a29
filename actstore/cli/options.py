"""Options that several commands share. An option that is left out is None, so that the library's default holds."""

from typing import Annotated, Any

import typer

from actstore.messages import ActstoreError


def option(help: str, metavar: str | None = None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, **settings)


def given(arguments: dict[str, Any], *leave_out: str) -> dict[str, Any]:
    """A command's `locals()` as keyword arguments for the library."""
    return {name: value for name, value in arguments.items() if value is not None and name not in leave_out}


StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
ResultsArgument = Annotated[str, typer.Argument(metavar="RESULTS", help="A results folder.")]
Out = Annotated[str, typer.Option(help="The results folder to add to.", metavar="DIR")]
Models = Annotated[list[str] | None, option("A stored model's label; repeatable. Default: all.", "LABEL")]
Component = Annotated[str | None, option("Stored components. Default: resid.", "NAME")]
Layers = Annotated[str | None, option("Numbers and inclusive ranges. Default: all.", "0,4-8")]
Heads = Annotated[str | None, option("For attn: some heads side by side, their mean, or each alone.", "0,3|mean|each")]
Where = Annotated[str | None, option("A filter such as \"upos == 'VERB'\".", "EXPR")]
Pool = Annotated[str | None, option("Default: last for words and texts, mean for spans.", "last|first|mean|max")]
Workers = Annotated[int | None, option("Start this many worker processes.", "N")]
Gpus = Annotated[str | None, option("A worker per GPU. Default: one GPU where there is one.", "all|0,1|none")]
Scheduler = Annotated[str | None, option("Run on this Dask scheduler's workers.", "ADDRESS")]
Format = Annotated[
    str | None, option("The files' format. Default: from their names and first lines.", "FORMAT", "--format")
]
Encoding = Annotated[str | None, option("The files' encoding. Default: utf-8.", "NAME")]
TextColumn = Annotated[str | None, option("The column of a table that holds the text.", "NAME")]
Data = Annotated[list[str] | None, option("A file, a folder or ud:NAME@RELEASE; repeatable.", "[SPLIT=]FILE")]
MoreData = Annotated[
    list[str] | None, typer.Argument(hidden=True, metavar="")
]  # what a shell makes of `--data *.conllu`
MinCount = Annotated[int | None, option("Keep forms and labels that occur this often.", "N")]
SplitBy = Annotated[str | None, option("Default: given where there are splits, or else text.", "given|text|example")]
GroupBy = Annotated[str | None, option("Keep this column's groups together.", "COLUMN")]
Seeds = Annotated[str | None, option("Default: 0.", "0-4")]
RowsTask = Annotated[str | None, option("Use this task's examples. Default: every word.", "NAME")]
Paper = Annotated[bool | None, option("Train with the papers' own settings.", None, "--paper")]
MaxSteps = Annotated[int | None, option("The most batches that a trained probe sees.", "N")]
ModelName = Annotated[str, option("A short name (see `actstore models`), Hub id or folder.", "NAME")]
TrustRemoteCode = Annotated[bool | None, option("Let the model run its own code.", None, "--trust-remote-code")]
MaxMemory = Annotated[str | None, option("Offload weights to stay within this, such as 20GB.", "SIZE")]
Choice = Annotated[str | None, option("Needed where the folder has several.", "NAME")]


def all_data(data: list[str] | None, more: list[str] | None) -> list[str] | None:
    if more and not data:
        raise ActstoreError(f"Unexpected argument {more[0]!r}. Files follow --data, and the store --store.")
    if more and data and (len(data) > 1 or "=" in data[0]):
        raise ActstoreError(f"Cannot tell which --data or split {more[0]!r} belongs to. Give it a --data of its own.")
    return [*data, *(more or [])] if data else None
