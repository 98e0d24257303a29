"""Writes the command and API reference from the code: `python -m tests.support.reference`."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import typer

import actstore
from actstore.cli.app import build_app
from actstore.cli.commands import COMMANDS
from actstore.settings import Settings, declared_in_order

DOCS = Path(__file__).parents[2] / "docs"
_PACKAGES = [
    "",
    ".corpus",
    ".extract",
    ".query",
    ".store",
    ".probes",
    ".causal",
    ".results",
    ".report",
    ".workflows",
    ".service",
]
_COMMANDS = """# Commands

Progress and notices go to stderr, and results to stdout. A mistake gives a short message and a non-zero exit status.
Running a command again does only what is missing. `extract` is also a program of its own. Without `--data` it uses the
store's corpus or, for a new store, the bundled sample. The singular and the plural of a flag such as
`--layers` or `--task` mean the same.
"""
_API = """# Python API

This is everything public. Settings are keyword arguments of the functions that name them. Mistakes raise
`ActstoreError`, and notices go to the `actstore` logger. The singular and the plural of a keyword such as
`layers`, `tasks` or `model` mean the same.
"""


def commands():
    parts = [_COMMANDS]
    for name, command in typer.main.get_command(build_app(COMMANDS)).commands.items():
        arguments = [
            parameter.metavar
            for parameter in command.params
            if parameter.param_type_name == "argument" and parameter.metavar
        ]
        parts.append(f"## {' '.join([name, *arguments])}\n\n{command.help}\n")
        rows = []
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            flag = " ".join(filter(None, ["/".join(option.opts + option.secondary_opts), option.metavar]))
            note = " Required." if option.required else f" Default: {option.default}." if option.default else ""
            rows.append(f"| `{flag}` | {option.help}{note} |".replace("|", "\\|").replace(" \\| ", " | ")[1:-2] + "|")
        if rows:
            parts.append("\n".join(["| Flag | Meaning |", "|---|---|", *rows, ""]))
    return "\n".join(parts)


def api():
    parts, seen = [_API], set()
    for package in (import_module(f"actstore{name}") for name in _PACKAGES):
        parts.append(f"## {package.__name__}\n\n{package.__doc__}\n")
        names = package.__all__
        if package is actstore:  # its functions are described with the packages that they belong to
            functions = [name for name in names if name.islower()]
            parts.append(
                f"These everyday functions import from here too: {', '.join(map('`{}`'.format, functions))}.\n"
            )
            names = [name for name in names if name not in functions]
        for name in names:
            member = getattr(package, name)
            if member in seen or not callable(member):
                parts.append(f"`{name}` is {'also here' if member in seen else 'the path of the bundled sample'}.\n")
            elif inspect.isclass(member):
                parts += _class(member)
            else:
                parts.append(_function(f"### {name}", member))
            seen.add(member)
    return "\n".join(parts)


def _class(kind):
    parts = [f"### {kind.__name__}\n\n{inspect.getdoc(kind)}\n"]
    if dataclasses.is_dataclass(kind) and (rows := list(_fields(kind))):
        parts.append("\n".join(["| Field | Default | Meaning |", "|---|---|---|", *rows, ""]))
    for name, member in vars(kind).items() if not dataclasses.is_dataclass(kind) else ():
        if isinstance(member, property):
            parts.append(f"- `{name}`" + (f": {member.__doc__}\n" if member.__doc__ else "\n"))
        elif inspect.isfunction(member) and not name.startswith("_"):
            parts.append(_function(f"#### {kind.__name__}.{name}", member))
    return parts


def _fields(kind):
    for declared in declared_in_order(kind) if issubclass(kind, Settings) else ():
        yield f"| `{declared.name}` | `{declared.default!r}` | {declared.metadata['meaning']} |"
    for ancestor in reversed(kind.__mro__[:-1]):
        for field, meaning in pairwise(ast.parse(inspect.getsource(ancestor)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(meaning, ast.Expr):
                default = (
                    f"`{ast.unparse(field.value)}`" if field.value and not isinstance(field.value, ast.Call) else ""
                )
                yield f"| `{field.target.id}` | {default} | {meaning.value.value} |"


def _function(heading, function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    signature = re.sub(r"PosixPath\(.*?\)", "...", str(inspect.Signature(parameters)))
    text, _, arguments = inspect.getdoc(function).partition("Args:\n")
    listed = re.sub(r"(?m)^    ([\w*]+):", r"- `\1`:", re.sub(r"\n {8}", " ", arguments))
    return f"{heading}\n\n`{function.__name__}{signature}`\n\n{text}{listed}\n"


PAGES = {"commands.md": commands, "api.md": api}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
