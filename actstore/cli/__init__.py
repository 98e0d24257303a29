"""The command line. Each command parses its flags, calls one library function, and prints the result.

A command imports what it needs only when it is built or run, so that `--help` is quick.
"""

from actstore.cli.app import extract_main, main

__all__ = ["extract_main", "main"]
