"""A results folder: its tables, its runs and its saved probes. `docs/results.md` specifies it."""

from actstore.results.view import Results, open_results

__all__ = ["Results", "open_results"]
