"""PCA of every layer's words: actstore from disk, scikit-learn from RAM."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA, IncrementalPCA

from actstore import open_store
from actstore.probes import fit_pca
from benchmarks.harness import Bench, print_comparison, timed

LAYERS = [0, 4, 8, 12]


def run(bench: Bench) -> None:
    store, model = open_store(bench.gum_store()), bench.label
    values = store.select(model, layers=LAYERS).values[0]

    def sweep(estimator: PCA | IncrementalPCA, dtype: type) -> float:
        return sum(timed(partial(estimator.fit, layer.astype(dtype))) for layer in values)

    contenders = {
        "actstore": lambda: timed(lambda: fit_pca(store, model=model, layers=LAYERS, gpus="none")),
        "scikit-learn PCA, float64": partial(sweep, PCA(), np.float64),
        "scikit-learn PCA, float32": partial(sweep, PCA(), np.float32),
    }
    if bench.slow_peers:
        contenders["scikit-learn IncrementalPCA, float32"] = partial(sweep, IncrementalPCA(), np.float32)
    operations = values.size * values.shape[2]  # half a product, since it is symmetric
    title = f"PCA: {model}, {len(LAYERS)} layers of {values.shape[1]:,} words"
    print_comparison(title, bench.medians(contenders), bench.share_of_matmul(operations))
