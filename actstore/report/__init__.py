"""Results as figures, terminal tables and one HTML page."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use

if TYPE_CHECKING:
    from actstore.report.page import write_report

__all__ = ["write_report"]
__getattr__ = on_first_use(__name__, {"write_report": ".page"})
