"""A results folder: its tables, its runs and its saved probes. `docs/results.md` specifies it."""

from actstore.results.errors import Errors
from actstore.results.view import Results, open_results

__all__ = ["Errors", "Results", "open_results"]
