"""Probes and analyses over lazy reads of a store."""

from actstore.probes.fit import fit_probes
from actstore.probes.pca import fit_pca
from actstore.probes.saved import SavedProbe, load_probe
from actstore.probes.settings import ProbeSettings, Selection
from actstore.probes.similarity import compare
from actstore.probes.steering import steer
from actstore.results import Results, open_results

__all__ = [
    "ProbeSettings",
    "Results",
    "SavedProbe",
    "Selection",
    "compare",
    "fit_pca",
    "fit_probes",
    "load_probe",
    "open_results",
    "steer",
]
