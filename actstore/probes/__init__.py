"""Probes and analyses over lazy reads of a store."""

from actstore.probes.fit import fit_probes
from actstore.probes.pca import fit_pca
from actstore.probes.settings import ProbeSettings, Selection
from actstore.results import Results, open_results

__all__ = ["ProbeSettings", "Results", "Selection", "fit_pca", "fit_probes", "open_results"]
