"""Generating into a store, and under a monitor, against batched `generate` alone. All have the model loaded."""

from functools import partial
from itertools import count
from typing import Any

import pandas as pd
import transformers

from actstore.corpus import SAMPLE, load_corpus
from actstore.probes import fit_probes, load_probe
from actstore.store import annotate
from actstore.workflows import Monitor, generate
from benchmarks.harness import Bench, timed

MODEL, PROMPTS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 64


def run(bench: Bench) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    texts = load_corpus(SAMPLE).texts["text"][:PROMPTS]
    chats = [[{"role": "user", "content": f"Write a story that starts: {text}"}] for text in texts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    alone, numbers = partial(model.generate, **inputs, max_new_tokens=NEW_TOKENS, do_sample=False), count()
    with bench.scratch() as folder:

        def into_store(source: Any = model, **settings: Any) -> Any:
            return generate(source, chats, folder / f"{next(numbers)}.zarr", max_new_tokens=NEW_TOKENS, **settings)

        replies = into_store(layers=15).texts
        annotate(folder / "0.zarr", pd.DataFrame({"reply_id": replies["reply_id"], "odd": replies.index % 2}))
        results = fit_probes(folder / "0.zarr", "odd", unit="subword", where="generated", control="none")
        monitor = Monitor(load_probe(results.path), model)

        def monitored() -> None:
            with monitor:
                alone()

        contenders = {
            "generate alone": alone,
            "under a monitor": monitored,
            "into a store, every layer": into_store,
            "into a store, layer 15": partial(into_store, layers=15),
            "into a store, every layer, with loading": partial(into_store, MODEL),
        }
        seconds = bench.medians({name: partial(timed, action) for name, action in contenders.items()})
    print(f"\n{MODEL}: {PROMPTS} chats of up to {inputs['input_ids'].shape[1]} tokens, and {NEW_TOKENS} new ones")
    for name, taken in seconds.items():
        print(f"  {name:<46}{taken:9.2f} s  {taken / seconds['generate alone']:.3f}x")
