"""The `actstore` and `extract` programs."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from actstore.cli import analyses, stores
from actstore.messages import ActstoreError
from actstore.version import VERSION

_INTERRUPTED = 130
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
app = typer.Typer(no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}, **_PLAIN)
for command in (*stores.COMMANDS, *analyses.COMMANDS):
    app.command()(command)

extract_app = typer.Typer(**_PLAIN)
extract_app.command()(stores.extract)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"actstore {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Store a language model's activations once, then select and probe them lazily."""


def main(arguments: Sequence[str] | None = None) -> None:
    _run(app, "actstore", arguments)


def extract_main(arguments: Sequence[str] | None = None) -> None:
    _run(extract_app, "extract", arguments)


def _run(program: typer.Typer, name: str, arguments: Sequence[str] | None) -> None:
    gc.set_threshold(100_000)  # by default, collections take a quarter of the time of imports and of reading tables
    atexit.register(gc.freeze)  # spares the last collection, which takes half a second with these libraries loaded
    try:
        program(arguments, prog_name=name)
    except ActstoreError as error:
        sys.exit(f"Error: {error}")
    except (OSError, MemoryError, RuntimeError) as error:
        from actstore.compute.memory import is_out_of_memory

        if is_out_of_memory(error):
            sys.exit("Error: Out of memory. What was finished is kept: free some, or use less data, and run it again.")
        if not isinstance(error, OSError):
            raise
        advice = " What was finished is kept: make room, then run the command again."
        sys.exit(f"Error: {error}.{advice if error.errno in _NO_ROOM else ''}")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print(
                "Interrupted. What was finished is kept: run the command again to go on.", file=sys.stderr, flush=True
            )
            os._exit(_INTERRUPTED)  # without waiting for arithmetic in other threads, whose results nobody wants
        raise
