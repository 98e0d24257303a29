"""The logit lens over every layer of a store, against its matrix products alone."""

import torch

from actstore.compute import onednn
from actstore.extract import extract_activations
from actstore.groups import blocks
from actstore.workflows import lens
from benchmarks.harness import Bench, cpu_timed, print_comparison

ROWS_AT_ONCE, IDS_AT_ONCE = 2048, 512


def run(bench: Bench) -> None:
    import transformers

    model = bench.model(bench.models[0])
    store = extract_activations(model, bench.gum, bench.work / "lens.zarr", name=bench.label, limit=bench.size(200, 10))
    rows = torch.as_tensor(store.select(unit="subword").values).flatten(0, 2)
    weight = transformers.AutoModelForCausalLM.from_pretrained(model).get_output_embeddings().weight.detach()
    multiply = onednn.linear if onednn.takes(weight) else torch.nn.functional.linear

    def products() -> None:
        """In blocks that stay in the cache, which is the fastest way."""
        for some in blocks(len(rows), ROWS_AT_ONCE):
            for ids in blocks(len(weight), IDS_AT_ONCE):
                multiply(rows[some], weight[ids])

    contenders = {"actstore": lambda: cpu_timed(lambda: lens(store)), "its products alone": lambda: cpu_timed(products)}
    title = f"Lens: {len(rows):,} vectors of {bench.label} onto {len(weight):,} tokens, in processor time"
    print_comparison(title, bench.medians(contenders))
