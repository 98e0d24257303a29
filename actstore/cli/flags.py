"""Turns settings into a command's flags. A flag that is left out is not passed on, so the library's default holds."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from functools import wraps
from typing import Annotated, Any, get_args

import typer

from actstore.messages import ActstoreError
from actstore.settings import Settings, declared_in_order, spell_default

Command = Callable[..., None]


def option(help: str, metavar: str | None = None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, **settings)


StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
Out = Annotated[str, typer.Option(help="The results folder to add to.", metavar="DIR")]
ModelName = Annotated[str, option("A short name (see `actstore models`), Hub id or folder.", "NAME")]
Data = Annotated[list[str] | None, option("A file, a folder or ud:NAME@RELEASE; repeatable.", "[SPLIT=]FILE")]
# What a shell makes of `--data *.conllu`.
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
Choice = Annotated[str | None, option("Needed where there are several.", "NAME")]
AsJson = Annotated[bool, option("Print JSON.", None, "--json")]


def with_flags(
    command: Command,
    kinds: type[Settings] | list[type[Settings]],
    only: Collection[str] | None = None,
    leave_out: Collection[str] = (),
) -> Command:
    """`command` takes the settings that were given as `**settings`."""
    flags = [
        _parameter(declared)
        for kind in (kinds if isinstance(kinds, list) else [kinds])
        for declared in declared_in_order(kind)
        if declared.metadata["flag"] and declared.name not in leave_out and (only is None or declared.name in only)
    ]
    named = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]

    @wraps(command)
    def with_given(**arguments: Any) -> None:
        absent = {flag.name for flag in flags if arguments[flag.name] is None}
        command(**{name: value for name, value in arguments.items() if name not in absent})

    with_given.__signature__ = inspect.Signature([*named, *flags])  # type: ignore[attr-defined]
    with_given.__annotations__ = {parameter.name: parameter.annotation for parameter in (*named, *flags)}
    return with_given


def all_data(data: list[str] | None, more: list[str] | None) -> list[str] | None:
    if more and not data:
        raise ActstoreError(f"Unexpected argument {more[0]!r}. Files follow --data, and the store --store.")
    if more and data and (len(data) > 1 or "=" in data[0]):
        raise ActstoreError(f"Cannot tell which --data or split {more[0]!r} belongs to. Give it a --data of its own.")
    from actstore.corpus.sources import DataPaths  # not before now, so that --help does not wait for pandas

    return DataPaths([*data, *(more or [])]) if data else None


def _parameter(declared: Field) -> inspect.Parameter:
    about, is_required = declared.metadata, declared.default is MISSING
    flag = about["flag"] if isinstance(about["flag"], str) else "--" + declared.name.replace("_", "-")
    help = about["meaning"].replace("`", "")
    if about["repeatable"]:
        help += " Repeatable."
    if default := spell_default(declared):
        help += f" Default: {default}."
    kind = _type_on_command_line(declared)
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required else None,
        annotation=Annotated[kind if is_required else kind | None, option(help, about["metavar"], flag)],
    )


def _type_on_command_line(declared: Field) -> Any:
    """Text, unless the setting takes nothing but one kind of number, or nothing but true and false."""
    if declared.metadata["repeatable"]:
        return list[str]
    kinds = set(get_args(declared.type) or [declared.type]) - {type(None)}
    return kinds.pop() if len(kinds) == 1 and kinds <= {bool, int, float} else str
