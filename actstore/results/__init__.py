"""The results folder: its tables, its runs and its saved probes. `docs/results.md` specifies the format.

- `folder.py` writes a folder, through `tables.py`, `parquet.py` and `saved.py`. `view.py` reads it for users.
- `runs.py`, `ledger.py`, `questions.py` and `receipts.py` decide which results are done, and which are superseded.
- `measures.py` and `metrics.py` compute metrics, and `estimates.py` and `bootstrap.py` their intervals.
- `chance.py` and `independence.py` test a result against chance.
- `summary.py`, `differences.py`, `errors.py` and `audit.py` draw conclusions from saved scores and predictions.
"""

from actstore.results.errors import Errors
from actstore.results.view import Results, open_results

__all__ = ["Errors", "Results", "open_results"]
