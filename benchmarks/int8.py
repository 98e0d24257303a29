"""What storing int8 does to ridge accuracy and to dimensionality, layer by layer."""

from actstore.extract import extract_activations
from actstore.probes import fit_pca, fit_probes
from actstore.query import copy_store
from benchmarks.harness import Bench

MODELS, SENTENCES = ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"), 1500


def run(bench: Bench) -> None:
    for model in map(bench.model, bench.size(MODELS, MODELS[:1])):
        with bench.scratch() as folder:
            exact = extract_activations(model, bench.gum[::2], folder / "exact.zarr", limit=bench.size(SENTENCES, 60))
            stores = exact, copy_store(exact, folder / "int8.zarr", dtype="int8")
            scores = [fit_probes(store, "upos", control="none").scores for store in stores]
            sizes = [fit_pca(store).dimensionality["id90_without_outliers"] for store in stores]
            described = [next(iter(store.info()["models"].values())) for store in stores]
        errors = described[1]["components"]["resid"]["error"].values()
        print(
            f"\n{model}, {scores[0]['n_train'][0]:,} train and {scores[0]['n_test'][0]:,} test words, at worst:\n"
            f"  accuracy moves by {(scores[1]['accuracy'] - scores[0]['accuracy']).abs().max():.4f}, "
            f"ID90 without outliers by {(sizes[1] / sizes[0] - 1).abs().max():.2%}, a row by {max(errors):.2%}\n"
            f"  {2 * described[1]['bytes'] / described[0]['bytes']:.3f} of float16's size",
            flush=True,
        )
