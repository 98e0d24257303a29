"""Fits probes to stored activations, and runs the other analyses of a store, without holding a layer in memory."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use

if TYPE_CHECKING:
    from actstore.probes.analyses.erasure import fit_eraser
    from actstore.probes.analyses.pca import fit_pca
    from actstore.probes.analyses.probing import fit_probes
    from actstore.probes.analyses.regression import regress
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
    "fit_eraser",
    "fit_pca",
    "fit_probes",
    "load_probe",
    "open_results",
    "regress",
    "steer",
]
__getattr__ = on_first_use(
    __name__,
    {
        "ProbeSettings": ".settings",
        "Results": "actstore.results",
        "SavedProbe": ".saved",
        "Selection": ".settings",
        "compare": ".analyses.similarity",
        "fit_eraser": ".analyses.erasure",
        "fit_pca": ".analyses.pca",
        "fit_probes": ".analyses.probing",
        "load_probe": ".saved",
        "open_results": "actstore.results",
        "regress": ".analyses.regression",
        "steer": ".analyses.steering",
    },
)
