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
    name, n_prompts, new_tokens = bench.model(MODEL), bench.size(PROMPTS, 12), bench.size(NEW_TOKENS, 3)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = load_corpus(SAMPLE).texts["text"][:n_prompts]
    chats = [[{"role": "user", "content": f"Write a story that starts: {text}"}] for text in texts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    alone, numbers = partial(model.generate, **inputs, max_new_tokens=new_tokens, do_sample=False), count()
    middle = model.config.num_hidden_layers // 2
    with bench.scratch() as folder:

        def into_store(source: Any = model, **settings: Any) -> Any:
            return generate(source, chats, folder / f"{next(numbers)}.zarr", max_new_tokens=new_tokens, **settings)

        replies = into_store(layers=middle).texts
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
            f"into a store, layer {middle}": partial(into_store, layers=middle),
            "into a store, every layer, with loading": partial(into_store, name),
        }
        seconds = bench.medians({way: partial(timed, action) for way, action in contenders.items()})
    print(f"\n{MODEL}: {n_prompts} chats of up to {inputs['input_ids'].shape[1]} tokens, and {new_tokens} new ones")
    for way, taken in seconds.items():
        print(f"  {way:<46}{taken:9.2f} s  {taken / seconds['generate alone']:.3f}x")
