"""Collects receipts for the results that analyses return, and later checks that those results are still current.

A study uses this to skip the steps that it has already done.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Receipt

_collected: ContextVar[list[Receipt] | None] = ContextVar("collected receipts", default=None)


@contextmanager
def collecting_receipts() -> Iterator[list[Receipt]]:
    """Yield a list that receives the receipts of every analysis that is run within this block."""
    receipts: list[Receipt] = []
    token = _collected.set(receipts)
    try:
        yield receipts
    finally:
        _collected.reset(token)


def issue_receipt(receipt: Receipt) -> None:
    """Add a receipt to the list of the enclosing `collecting_receipts` block, if there is one."""
    receipts = _collected.get()
    if receipts is not None:
        receipts.append(receipt)


class ReceiptChecker:
    """Checks receipts against a results folder. It reads each table and ledger once, and misses later changes."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._finished = cache(folder.finished)
        self._ledger = cache(folder.runs.ledger)

    def all_current(self, receipts: Iterable[Receipt]) -> bool:
        """Tell whether every result on these receipts still has all its rows, and is not superseded."""
        return all(self._is_current(receipt, slot) for receipt in receipts for slot in receipt.keys)

    def _is_current(self, receipt: Receipt, slot: str) -> bool:
        """Tell whether the slot's current run has the very result that the receipt names, not superseded."""
        ledger = self._ledger(receipt.ledger)
        if ledger is None or slot not in ledger.current:
            return False
        run = ledger.current[slot]
        finished = self._finished(receipt.table, ledger.each_head)
        if not ledger.has_result(run, slot, receipt.keys[slot], finished):
            return False
        return not ledger.is_superseded(run, slot, row={})
