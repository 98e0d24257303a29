import threading

import pandas as pd
import pytest

from actstore.analysis import writing
from actstore.analysis.base import Output
from actstore.analysis.writing import OutputWriter


class Folder:
    """Notes the layers of each batch, and fails from the batch `full_from` on."""

    def __init__(self, full_from=100):
        self.batches = []
        self.full_from = full_from
        self.written = threading.Semaphore(0)

    def add(self, scores):
        if len(self.batches) >= self.full_from:
            raise OSError("No space left on device")
        self.batches.append(scores["layer"].tolist())
        self.written.release()


def output(layer):
    return Output({"scores": [pd.DataFrame({"layer": [layer]})]})


def test_quick_results_are_written_together_even_after_an_interruption(monkeypatch):
    monkeypatch.setattr(writing, "BATCH_SECONDS", 600)
    folder = Folder()
    with pytest.raises(KeyboardInterrupt), OutputWriter(folder) as writer:  # noqa: PT012
        for layer in range(4):
            writer.add(output(layer))
        raise KeyboardInterrupt
    assert folder.batches == [[0], [1, 2, 3]]


def test_a_result_does_not_wait_for_the_next_job(monkeypatch):
    monkeypatch.setattr(writing, "BATCH_SECONDS", 0.2)
    folder = Folder()
    with OutputWriter(folder) as writer:
        for layer in range(2):
            writer.add(output(layer))
            assert folder.written.acquire(timeout=60)
        assert folder.batches == [[0], [1]]


def test_a_batch_that_cannot_be_written_is_an_error(monkeypatch):
    monkeypatch.setattr(writing, "BATCH_SECONDS", 600)
    with pytest.raises(OSError, match="No space"), OutputWriter(Folder(full_from=1)) as writer:  # noqa: PT012
        writer.add(output(0))
        writer.add(output(1))
