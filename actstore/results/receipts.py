"""Keeps track of the results that calls return, so that a caller can later ask the ledgers whether they still hold."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Receipt

_collected: ContextVar[list[Receipt] | None] = ContextVar("collected receipts", default=None)


@contextmanager
def collecting_receipts() -> Iterator[list[Receipt]]:
    """Gather the receipts of every analysis that is run within this block."""
    receipts: list[Receipt] = []
    token = _collected.set(receipts)
    try:
        yield receipts
    finally:
        _collected.reset(token)


def issue(receipt: Receipt) -> None:
    """Hand a receipt to whoever is collecting them."""
    receipts = _collected.get()
    if receipts is not None:
        receipts.append(receipt)


class ReceiptChecker:
    """Reads each table and ledger once, so it is of the folder as it was when first asked."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._finished = cache(folder.finished)
        self._ledger = cache(folder.runs.ledger)

    def all_current(self, receipts: Iterable[Receipt]) -> bool:
        """Tell whether every one of these results is still whole and current."""
        return all(self._holds(receipt, slot) for receipt in receipts for slot in receipt.keys)

    def _holds(self, receipt: Receipt, slot: str) -> bool:
        ledger = self._ledger(receipt.ledger)
        if ledger is None or slot not in ledger.current:
            return False
        run = ledger.current[slot]
        finished = self._finished(receipt.table, ledger.each_head)
        return ledger.holds(run, slot, receipt.keys[slot], finished) and not ledger.is_superseded(run, slot, {})
