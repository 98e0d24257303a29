"""Turns classes of settings into a command's flags, and defines the flags that several commands share.

A flag that is left out is not passed on, so the library's default holds.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from functools import wraps
from typing import Annotated, Any, get_args

import typer

from actstore.cli.help import MAIN_FLAGS, WHICH_PROBE, group_title
from actstore.messages import ActstoreError
from actstore.settings import Settings, declared_in_order, declaring_class, spell_default

Command = Callable[..., None]


def option(help: str, metavar: str | None = None, *names: str, group: str = MAIN_FLAGS, **settings: Any) -> Any:
    """Declare a flag, which `--help` lists under the title `group` and without its default.

    `names` are its spellings, if those differ from the parameter's name. `settings` go to `typer.Option`.
    """
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel=group, **settings)


def _probe_option(meaning: str, metavar: str) -> Any:
    """Declare one of the flags that pick a saved probe from a results folder."""
    return option(f"{meaning}, if the folder has several.", metavar, group=WHICH_PROBE)


StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
Out = Annotated[str, typer.Option(help="The results folder to add to.", metavar="DIR")]
ModelName = Annotated[str, option("A short name (see `actstore models`), Hub id or folder.", "NAME")]
Data = Annotated[list[str] | None, option("A file, a folder or ud:NAME@RELEASE; repeatable.", "[SPLIT=]FILE")]
# A shell expands `--data *.conllu` into one value of the flag and further arguments, which this takes.
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
AsJson = Annotated[bool, option("Print JSON.", None, "--json")]
ProbeTask = Annotated[str | None, _probe_option("The task that the probe was fitted for", "NAME")]
ProbeKind = Annotated[str | None, _probe_option("The kind of probe, such as ridge", "NAME")]
ProbeComponent = Annotated[str | None, _probe_option("The component that was probed", "NAME")]
ProbeHead = Annotated[str | None, _probe_option("The attention heads that were probed", "NAME")]
ProbeRun = Annotated[str | None, _probe_option("The probe's run, as in the run column of scores.csv", "NAME")]
ProbeSeed = Annotated[str | None, _probe_option("The seed that the probe was fitted with", "N")]


def with_flags(
    command: Command,
    classes: type[Settings] | list[type[Settings]],
    only: Collection[str] | None = None,
    leave_out: Collection[str] = (),
) -> Command:
    """Wrap a command so that Typer sees a flag for each setting of `classes`, besides the command's own parameters.

    `only` and `leave_out` choose settings by name. `command` receives those that the user gave as `**settings`.
    """
    flags = []
    for settings_class in classes if isinstance(classes, list) else [classes]:
        for declared in declared_in_order(settings_class):
            is_chosen = (only is None or declared.name in only) and declared.name not in leave_out
            if is_chosen and declared.metadata["flag"]:
                flags.append(_parameter(settings_class, declared))
    own_parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]

    @wraps(command)
    def with_given(**arguments: Any) -> None:
        absent = {flag.name for flag in flags if arguments[flag.name] is None}
        command(**{name: value for name, value in arguments.items() if name not in absent})

    parameters = [*own_parameters, *flags]
    with_given.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_given.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_given


def all_data(data: list[str] | None, more: list[str] | None) -> list[str] | None:
    """Join the values of `--data` with the `more` files that a shell pattern put after it. Return None if there are
    none.

    Further files are refused unless they follow a single `--data` that names no split.
    """
    if more and not data:
        raise ActstoreError(f"Unexpected argument {more[0]!r}. Files follow --data, and the store --store.")
    if more and data and (len(data) > 1 or "=" in data[0]):
        raise ActstoreError(f"Cannot tell which --data or split {more[0]!r} belongs to. Give it a --data of its own.")
    from actstore.corpus.sources import DataPaths  # not before now, so that --help does not wait for pandas

    return DataPaths([*data, *(more or [])]) if data else None


def _parameter(settings_class: type[Settings], declared: Field) -> inspect.Parameter:
    """Build the parameter that Typer turns into a setting's flag. Unless it is required, its default is None."""
    metadata = declared.metadata
    flag = metadata["flag"] if isinstance(metadata["flag"], str) else "--" + declared.name.replace("_", "-")
    help = metadata["meaning"].replace("`", "")
    if metadata["repeatable"]:
        help += " Repeatable."
    spelt_default = spell_default(declared)
    if spelt_default:
        help += f" Default: {spelt_default}."
    value_type = _type_on_command_line(declared)
    default: Any
    if declared.default is MISSING:
        default = inspect.Parameter.empty
        group = MAIN_FLAGS
    else:
        default = None
        value_type = value_type | None
        group = group_title(declaring_class(settings_class, declared.name))
    typer_option = option(help, metadata["metavar"], flag, group=group)
    return inspect.Parameter(
        declared.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, typer_option]
    )


def _type_on_command_line(declared: Field) -> Any:
    """Return the type that Typer parses a flag as: text, unless the setting takes only `bool`, `int` or `float`."""
    if declared.metadata["repeatable"]:
        return list[str]
    types = set(get_args(declared.type) or [declared.type]) - {type(None)}
    if len(types) == 1 and types <= {bool, int, float}:
        return types.pop()
    return str
