"""A sweep of five strengths with `intervene --generate`, against five plain batched calls of `generate`."""

from functools import partial

import numpy as np
import transformers

from actstore.causal import Add, intervene
from actstore.corpus import SAMPLE, load_corpus
from benchmarks.harness import Bench, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRENGTHS = (-4, -2, 1, 2, 4)


def run(bench: Bench) -> None:
    name = bench.model(MODEL)
    n_prompts = bench.size(8, 2)
    new_tokens = bench.size(32, 3)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = load_corpus(SAMPLE).texts["text"][:n_prompts]
    chats = [[{"role": "user", "content": f"Write a story that starts: {text}"}] for text in texts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    vector = np.random.default_rng(0).normal(size=model.config.hidden_size)
    middle = model.config.num_hidden_layers // 2
    edits = [Add(vector, middle, strength, where="last or generated") for strength in STRENGTHS]

    def five_plain_calls() -> None:
        for _ in STRENGTHS:
            model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)

    sweep = partial(intervene, model, chats, edits, generate=new_tokens, tokenizer=tokenizer)
    contenders = {
        "five plain calls": five_plain_calls,
        "the sweep, with plain replies and losses": partial(sweep, controls=0),
        "the same with five random controls": sweep,
    }
    seconds = bench.medians({way: partial(timed, action) for way, action in contenders.items()})
    print(f"\n{MODEL}: {n_prompts} chats of up to {inputs['input_ids'].shape[1]} tokens, and {new_tokens} new ones")
    for way, taken in seconds.items():
        print(f"  {way:<46}{taken:9.2f} s  {taken / seconds['five plain calls']:.3f}x")
