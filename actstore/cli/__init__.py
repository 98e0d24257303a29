"""Thin commands: parse, call one library function, print. Each imports what it needs, so `--help` is quick."""

from actstore.cli.app import extract_main, main

__all__ = ["extract_main", "main"]
