"""Finds the code of a probe. Its module is imported only when it is used, since some need PyTorch."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from actstore.compute.jobs import Job
from actstore.probes.fitting.kinds import Probe
from actstore.probes.fitting.problem import FitResult, Work


def jobs_of(probe: Probe, work: Work) -> Iterator[Job[list[FitResult]]]:
    """Make the jobs that fit this probe."""
    if probe.estimator is not None:
        work = replace(work, estimator=probe.estimator)
    return import_module(f"actstore.probes.methods.{probe.module}").jobs(work)


def apply_of(probe: Probe) -> Any:
    """Return the function that scores rows with this probe's saved weights. All linear probes share one."""
    module = "linear" if probe.is_linear else probe.module
    return import_module(f"actstore.probes.methods.{module}").apply
