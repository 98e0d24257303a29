"""The `actstore` and `extract` programs."""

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
from actstore.messages import ActstoreError
from actstore.version import VERSION

_INTERRUPTED = 130
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, entries in GROUPS.items():
            with formatter.section(job):
                formatter.write_dl([(f"{name:<9}", entry.summary) for name, entry in entries.items()])


def build_app(wanted: Collection[str]) -> typer.Typer:
    """Only the wanted commands get their flags."""
    help_flags = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(cls=_ByJob, no_args_is_help=True, context_settings=help_flags, **_PLAIN)
    app.callback()(_program)
    for name, entry in COMMANDS.items():
        app.command(name, help=entry.summary)(entry.build() if name in wanted else lambda: None)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"actstore {VERSION}")
        raise typer.Exit


def _program(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Store a language model's activations once, then select and probe them lazily."""


def main(arguments: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    _run(lambda: build_app([word for word in words if word in COMMANDS][:1]), "actstore", arguments)


def extract_main(arguments: Sequence[str] | None = None) -> None:
    def build() -> typer.Typer:
        app = typer.Typer(**_PLAIN)
        app.command(help=COMMANDS["extract"].summary)(COMMANDS["extract"].build())
        return app

    _run(build, "extract", arguments)


def _skip_last_collection() -> None:
    """Spare the garbage collection at exit, which takes half a second with these libraries loaded."""
    # Triton, which CUDA builds of PyTorch bring, would report each of its objects that is left as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def _run(build: Callable[[], typer.Typer], name: str, arguments: Sequence[str] | None) -> None:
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
