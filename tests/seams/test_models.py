"""Every command that runs a model reads the same token ids, and survives a batch that runs out of memory."""

import random
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from actstore import ActstoreError
from actstore.causal import Add, intervene, patch
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.workflows import generate, score
from tests.support.models import WIDTH, byte_level_tokenizer, tiny_model

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
WORDS = ["The", "cat", "ran", "naïve", "鬱", "3.5", "(so)", "it's", "</s>", "two  spaces", "a\nb"]
EDIT = Add(np.ones(WIDTH), layer=1)


def rows_of(texts, kind, **columns):
    """A record for each text, as itself or as a user's message."""
    said = [{"text": text} if kind == "text" else {"messages": [{"role": "user", "content": text}]} for text in texts]
    return [row | {name: values[n] for name, values in columns.items()} for n, row in enumerate(said)]


class Commands:
    """Runs each command on some texts with one model, and returns its numbers."""

    def __init__(self, folder, kind, adds_bos, bos):
        self.model, self.kind = tiny_model("llama"), kind
        self.tokenizer = byte_level_tokenizer(adds_bos=adds_bos, chat_template=TEMPLATE)
        self.reading = {"tokenizer": self.tokenizer, "bos": bos}
        self._folder, self._count = folder, 0
        labelled = rows_of([f"Text {n}" for n in range(30)], kind, odd=[n % 2 for n in range(30)])
        store = extract_activations(self.model, labelled, self._new_store(), layers=2, **self.reading)
        self._probe = load_probe(fit_probes(store, "odd", control="none", out=folder / "results").path)

    def plain_ids(self, text):
        if self.kind == "chat":
            chat = [{"role": "user", "content": text}]
            return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        ids = self.tokenizer(text)["input_ids"]
        return [0, *ids] if self.reading["bos"] and ids[0] != 0 else ids

    def extract(self, texts, **settings):
        store = extract_activations(self.model, self._rows(texts), self._new_store(), **self.reading, **settings)
        return store.select(unit="subword").values

    def append(self, texts, **settings):
        path = self._new_store()
        extract_activations(self.model, self._rows(["First"]), path, **self.reading)
        store = extract_activations(
            self.model, self._rows(texts), path, append=True, tokenizer=self.tokenizer, **settings
        )
        return store.select(unit="subword").values

    def score(self, texts, **settings):
        scored = score(self._probe, self._rows(texts), model=self.model, tokenizer=self.tokenizer, **settings)
        return scored["score"].to_numpy()

    def generate(self, texts, **settings):
        store = generate(self.model, self._rows(texts), self._new_store(), max_new_tokens=3, **self.reading, **settings)
        return store.select(unit="subword")["token_id"].values

    def intervene(self, texts, **settings):
        prompts = self._rows(texts, answer=[" the"] * len(texts), distractor=[" a"] * len(texts))
        results = intervene(self.model, prompts, [EDIT], controls=3, **self.reading, **settings)
        return results.table("interventions")[["logit_diff", "kl", "loss"]].to_numpy()

    def patch(self, texts, **settings):
        clean, corrupted = ([f"{letter}{text[1:]}" for text in texts] for letter in "#~")
        corrupted = [row.get("messages") or row["text"] for row in self._rows(corrupted)]
        pairs = self._rows(clean, corrupted=corrupted, answer=[" the"] * len(texts), distractor=[" a"] * len(texts))
        return patch(self.model, pairs, layers=1, component="attn", **self.reading, **settings).table("patching")[
            "effect"
        ]

    def _rows(self, texts, **columns):
        return rows_of(texts, self.kind, **columns)

    def _new_store(self):
        self._count += 1
        return self._folder / f"{self._count}.zarr"


COMMANDS = ("extract", "append", "score", "generate", "intervene", "patch")
READINGS = [(kind, adds_bos, bos) for kind in ("text", "chat") for adds_bos in (False, True) for bos in (False, True)]


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return cache(lambda *reading: Commands(tmp_path_factory.mktemp("seams"), *reading))


@pytest.mark.parametrize(
    "reading",
    [
        r if r in (("text", False, True), ("chat", True, True)) else pytest.param(r, marks=pytest.mark.slow)
        for r in READINGS
    ],
    ids=str,
)
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_reads_the_ids_that_plain_transformers_reads(command, reading, commands):
    run, draw, seen = commands(*reading), random.Random(str(reading)), []
    texts = ["#" + " ".join(draw.choices(WORDS, k=draw.randint(2, 6))) for _ in range(3)]
    with run.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist())):
        getattr(run, command)(texts, batch_tokens=1)  # so that each text has a row to itself
    for text in texts:
        assert run.plain_ids(text) in seen


def failing_above(most_tokens, failures):
    def hook(_module, inputs):
        if inputs[0].shape[:2].numel() > most_tokens:
            failures.append(inputs[0].shape)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    return hook


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_halves_a_batch_that_runs_out_of_memory(command, commands, sample, notices):
    run, failures = commands("text", False, True), []
    texts = [f"#{text[:40]}" for text in sample.texts["text"][:24]]
    expected = getattr(run, command)(texts)
    with run.model.model.layers[1].register_forward_pre_hook(failing_above(150, failures)):
        np.testing.assert_allclose(getattr(run, command)(texts), expected, atol=2e-4)
    assert failures
    assert "Out of memory: going on with --batch-tokens" in notices.text


def test_copies_of_one_prompt_are_halved_too_and_a_text_that_cannot_fit_is_named(commands):
    run, failures = commands("text", False, True), []
    text = "#" + " the" * 50
    expected = run.intervene([text])
    with run.model.model.layers[1].register_forward_pre_hook(failing_above(110, failures)):
        np.testing.assert_allclose(run.intervene([text]), expected, atol=2e-4)
    assert failures
    with (
        run.model.model.layers[2].register_forward_pre_hook(failing_above(128, failures)),
        pytest.raises(ActstoreError, match="single text of 129 tokens"),
    ):
        run.intervene(["#" + " the" * 127])


@pytest.mark.parametrize("rule", [{"min_length": 4}, {"no_repeat_ngram_size": 2}])
def test_a_rule_that_counts_tokens_does_not_count_padding(rule, tmp_path):
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer()
    prompts = pd.DataFrame({"text": ["The", "She walked to the old station and sat down there"]})
    ids = torch.tensor([tokenizer("The")["input_ids"]])
    if "min_length" in rule:
        model.generation_config.eos_token_id = int(model(ids).logits[0, -1].argmax())
    else:  # so that it wants to repeat the token that padding repeats
        model.lm_head.register_forward_hook(lambda _m, _i, logits: logits + 100 * (torch.arange(700) == ids[0, 0]))
    model.generation_config.update(**rule)
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)[0]
    store = generate(model, prompts, tmp_path / "s.zarr", tokenizer=tokenizer, max_new_tokens=4)
    assert store.select(unit="subword", where="text == 0")["token_id"].values.tolist() == expected.tolist()


def test_score_refuses_to_read_text_otherwise_than_its_probe_did(commands):
    with pytest.raises(ActstoreError, match="leave out max_length"):
        commands("text", False, True).score(["The cat"], max_length=16)
