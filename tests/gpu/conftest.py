"""These tests need no network, and nothing beyond actstore's own dependencies, pytest and hypothesis."""

import pytest

from tests.support import strict_cupy


@pytest.fixture
def rehearsing(request):
    return request.config.getoption("--rehearse-gpu")


@pytest.fixture
def cupy_gpus(rehearsing, monkeypatch):
    """The value of `gpus` that sends CuPy's work to a device."""
    if rehearsing:
        strict_cupy.install(monkeypatch)
    return "0"


@pytest.fixture
def torch_gpus(rehearsing):
    """The same for PyTorch, which has no stand-in."""
    return "none" if rehearsing else "0"
