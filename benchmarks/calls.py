"""Small calls with a GPT-2 that is loaded already, against bare forward passes, and commands that load no weights.

The times are CPU seconds. Each call has been made once before, so the model's proofs are remembered.
"""

import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import SubprocessError
from typing import Any

import numpy as np
import torch
import transformers

from actstore.causal import Add, intervene
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.workflows import score
from benchmarks.harness import Bench, cpu_timed, print_comparison

_PROMPT = "When Mary and John got to the library, John gave a book to"
_N_SENTENCES = 12


def run(bench: Bench) -> None:
    name = bench.model("gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    n_layers = model.config.num_hidden_layers
    sentences = load_corpus(SAMPLE, limit=_N_SENTENCES).texts["text"].tolist()
    edit = Add(np.random.default_rng(0).normal(size=model.config.hidden_size), n_layers // 2, 2.0)
    with bench.scratch() as folder:
        store = extract_activations(model, SAMPLE, folder / "store", tokenizer=tokenizer, layers=n_layers, limit=60)
        fit_probes(store, tasks="upos", out=folder / "results", control="none")
        probe = load_probe(folder / "results")

        def extract() -> None:
            with bench.scratch() as scratch:
                extract_activations(model, sentences, scratch / "store", tokenizer=tokenizer)

        on_prompt = {
            "intervene": partial(intervene, model, [_PROMPT], [edit], tokenizer=tokenizer, controls=0),
            "two passes": partial(_forward, model, tokenizer, [_PROMPT], 2),
        }
        _compare(bench, "One edit on one prompt", on_prompt)
        padded_pass = {"a padded pass": partial(_forward, model.base_model, tokenizer, sentences, 1)}
        scoring = partial(score, probe, sentences, model=model, tokenizer=tokenizer)
        _compare(bench, f"{_N_SENTENCES} sentences, last layer", {"score": scoring} | padded_pass)
        _compare(bench, f"{_N_SENTENCES} sentences, every layer", {"extract": extract} | padded_pass)
        _compare_commands(bench, name, folder)


@torch.inference_mode()
def _forward(model: Any, tokenizer: Any, texts: list[str], n_passes: int) -> None:
    for _ in range(n_passes):
        model(**tokenizer(texts, padding=True, return_tensors="pt"))


def _compare(bench: Bench, title: str, contenders: dict[str, Callable[[], object]]) -> None:
    for contender in contenders.values():
        contender()
    print_comparison(title, bench.medians({name: partial(cpu_timed, call) for name, call in contenders.items()}))


def _compare_commands(bench: Bench, name: str, folder: Path) -> None:
    def dry_run(model: str) -> None:
        bench.run_command("extract", "--model", model, "--store", folder / "new", "--dry-run")

    def mistype() -> None:
        with suppress(SubprocessError, SystemExit):
            dry_run(str(folder / "no-such-model"))

    commands: dict[str, Callable[[], object]] = {
        "info": partial(bench.run_command, "info", folder / "store"),
        "extract --dry-run": partial(dry_run, name),
        "the same with a mistyped model": mistype,
    }
    timers = {label: partial(_cpu_of_command, bench, command) for label, command in commands.items()}
    print_comparison("Whole commands", bench.medians(timers))


def _cpu_of_command(bench: Bench, command: Callable[[], object]) -> float:
    """Return the CPU seconds of the process that `command` starts. A rehearsal runs it in this one."""
    who = bench.size(resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)
    before = resource.getrusage(who)
    command()
    after = resource.getrusage(who)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
