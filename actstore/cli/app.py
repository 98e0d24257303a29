"""The `actstore` and `extract` programs: builds the Typer app, and turns errors into short messages."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from actstore.cli.commands import COMMANDS, GROUPS
from actstore.cli.help import GroupedHelpCommand
from actstore.messages import ActstoreError
from actstore.version import VERSION

_INTERRUPTED = 130  # the exit status after Ctrl-C
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLAIN_OUTPUT: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _GroupedCommands(TyperGroup):
    """The whole program, whose help lists the commands under the titles in `GROUPS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, entries in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:<9}", entry.summary) for name, entry in entries.items()])


def build_app(wanted: Collection[str]) -> typer.Typer:
    """Build the `actstore` program. Only the `wanted` commands get their flags, since those take time to import."""
    help_flags = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(cls=_GroupedCommands, no_args_is_help=True, context_settings=help_flags, **_PLAIN_OUTPUT)
    app.callback()(_program)
    for name, entry in COMMANDS.items():
        command = entry.build() if name in wanted else lambda: None
        app.command(name, cls=GroupedHelpCommand, help=entry.summary)(command)
    return app


def _print_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if wanted:
        print(f"actstore {VERSION}")
        raise typer.Exit


def _program(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Store a language model's activations once, then select and probe them lazily."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `actstore` program with these arguments, or by default with those of the process."""
    words = sys.argv[1:] if arguments is None else arguments
    command_names = [word for word in words if word in COMMANDS]
    _run(lambda: build_app(command_names[:1]), "actstore", arguments)


def extract_main(arguments: Sequence[str] | None = None) -> None:
    """Run the `extract` program, which is the same as `actstore extract`."""

    def build() -> typer.Typer:
        entry = COMMANDS["extract"]
        app = typer.Typer(**_PLAIN_OUTPUT)
        app.command(cls=GroupedHelpCommand, help=entry.summary)(entry.build())
        return app

    _run(build, "extract", arguments)


def _skip_last_collection() -> None:
    """Spare the garbage collection at exit, which takes half a second with these libraries loaded."""
    # Triton, which CUDA builds of PyTorch bring, would report each of its objects that is left as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def _run(build: Callable[[], typer.Typer], name: str, arguments: Sequence[str] | None) -> None:
    """Build a program and run it. A user's mistake, a lack of memory or disk, or Ctrl-C ends it without a traceback."""
    gc.set_threshold(100_000)  # by default, collections take a quarter of the time of imports and of reading tables
    atexit.register(_skip_last_collection)
    try:
        build()(arguments, prog_name=name)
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
    except (SystemExit, KeyboardInterrupt) as stop:
        if getattr(stop, "code", _INTERRUPTED) == _INTERRUPTED:
            print(
                "Interrupted. What was finished is kept: run the command again to go on.", file=sys.stderr, flush=True
            )
            os._exit(_INTERRUPTED)  # without waiting for arithmetic in other threads, whose results nobody wants
        raise
