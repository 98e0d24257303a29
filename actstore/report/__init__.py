"""Shows results to the user: as one HTML report, as figures in a notebook, and as tables in the terminal."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use

if TYPE_CHECKING:
    from actstore.report.page import write_report

__all__ = ["write_report"]
__getattr__ = on_first_use(__name__, {"write_report": ".page"})
