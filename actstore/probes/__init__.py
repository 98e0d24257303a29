"""Probes and analyses over lazy reads of a store."""

from actstore.probes.analyses.pca import fit_pca
from actstore.probes.analyses.probing import fit_probes
from actstore.probes.analyses.similarity import compare
from actstore.probes.analyses.steering import steer
from actstore.probes.saved import SavedProbe, load_probe
from actstore.probes.settings import ProbeSettings, Selection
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
