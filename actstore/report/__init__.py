"""Results as figures, terminal tables and one HTML page."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actstore.report.page import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that printing a table does not wait for matplotlib.
    if name == "write_report":
        from actstore.report.page import write_report

        return write_report
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
