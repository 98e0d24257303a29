"""What needs both a model and probes."""

from actstore.workflows.demo import run_demo

__all__ = ["run_demo"]
