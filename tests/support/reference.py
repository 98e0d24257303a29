"""Writes the command and API reference from the code: `python -m tests.support.reference`."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import typer

from actstore.cli.app import app

DOCS = Path(__file__).parents[2] / "docs"
_PACKAGES = ["", ".corpus", ".extract", ".query", ".store", ".probes", ".results", ".report", ".workflows", ".service"]
_COMMANDS = """# Commands

Progress and notices go to stderr, and results to stdout. A mistake gives a short message and a non-zero exit status.
Running a command again does only what is missing. `extract` is also a program of its own. Without `--data` it uses the
store's corpus or, for a new store, the bundled sample.
"""
_API = """# Python API

This is everything public. Settings are keyword arguments of the functions that name them. Mistakes raise
`ActstoreError`, and notices go to the `actstore` logger.
"""


def commands():
    parts = [_COMMANDS]
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [own.metavar for own in command.params if own.param_type_name == "argument" and own.metavar]
        parts.append(f"## {' '.join([name, *arguments])}\n\n{command.help}\n")
        rows = []
        for own in (own for own in command.params if own.param_type_name == "option"):
            flag = " ".join(filter(None, ["/".join(own.opts + own.secondary_opts), own.metavar]))
            note = " Required." if own.required else f" Default: {own.default}." if own.default else ""
            rows.append(f"| `{flag}` | {own.help}{note} |".replace("|", "\\|").replace(" \\| ", " | ")[1:-2] + "|")
        parts += ["\n".join(["| Flag | Meaning |", "|---|---|", *rows, ""])] * bool(rows)
    return "\n".join(parts)


def api():
    parts, seen = [_API], set()
    for package in (import_module(f"actstore{name}") for name in _PACKAGES):
        parts.append(f"## {package.__name__}\n\n{package.__doc__}\n")
        for name in package.__all__:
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
    for own in reversed(kind.__mro__[:-1]):
        for field, meaning in pairwise(ast.parse(inspect.getsource(own)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(meaning, ast.Expr):
                default = (
                    f"`{ast.unparse(field.value)}`" if field.value and not isinstance(field.value, ast.Call) else ""
                )
                yield f"| `{field.target.id}` | {default} | {meaning.value.value} |"


def _function(heading, function):
    parameters = [
        own.replace(annotation=own.empty)
        for own in inspect.signature(function).parameters.values()
        if own.name != "self"
    ]
    signature = re.sub(r"PosixPath\(.*?\)", "...", str(inspect.Signature(parameters)))
    text, _, arguments = inspect.getdoc(function).partition("Args:\n")
    listed = re.sub(r"(?m)^    ([\w*]+):", r"- `\1`:", re.sub(r"\n {8}", " ", arguments))
    return f"{heading}\n\n`{function.__name__}{signature}`\n\n{text}{listed}\n"


PAGES = {"commands.md": commands, "api.md": api}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
