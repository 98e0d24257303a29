"""Results as figures, terminal tables and one HTML page."""

from actstore.report.page import write_report

__all__ = ["write_report"]
