import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actstore import ActstoreError, open_store
from actstore.causal import Add
from actstore.cli import main
from actstore.extract import extract_activations, layout
from actstore.models.running import generating
from actstore.models.weights import loading
from actstore.probes import fit_probes
from actstore.query import copy_store
from actstore.store import annotate, remove_model, verify_store
from actstore.workflows import generate
from actstore.workflows.generation import _Generation
from actstore.workflows.replies import ReplyRequests
from tests.support.data import snapshot
from tests.support.editing import Hooked
from tests.support.models import WIDTH, Plain, byte_level_tokenizer, relative_error, save_tiny, tiny_model

PROMPTS = ["The cat", "She walked to the old station and", "Why", "A dog barked at", "The cat"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """Many tokens end a reply."""
    folder = save_tiny(tmp_path_factory.mktemp("models") / "chatty", "llama")
    byte_level_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [1, *range(20, 700, 13)], "repetition_penalty": 1.3})
    )
    return folder


def ids_by_text(store, where=None, model=None):
    tokens = store.select(model, unit="subword", where=where)
    return [tokens["token_id"].values[tokens["text"].values == n].tolist() for n in range(len(store.texts))]


def plain_generate(model, ids, count):
    return model.generate(
        torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=int), max_new_tokens=count, do_sample=False
    )[0].tolist()


@pytest.mark.parametrize("kind", ["texts", "chats"])
def test_greedy_tokens_and_vectors_are_those_of_plain_transformers(kind, tiny, chatty, store):
    folder = tiny("gpt2") if kind == "texts" else chatty
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts = PROMPTS if kind == "texts" else [[{"role": "user", "content": text}] for text in PROMPTS]
    encode = (
        tokenizer if kind == "texts" else lambda chat: tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    )
    starts = [encode(prompt)["input_ids"] for prompt in prompts]
    opened = generate(folder, prompts, store, max_new_tokens=14, final_norm=True)
    expected = [plain_generate(model, ids, 14) for ids in starts]
    replies = [whole[len(ids) :] for whole, ids in zip(expected, starts, strict=True)]
    assert (ids_by_text(opened), ids_by_text(opened, "generated")) == (expected, replies)
    assert any(tokenizer(tokenizer.decode(reply))["input_ids"] != reply for reply in replies)
    vectors = np.concatenate([Plain(folder).hidden_states(ids) for ids in expected], axis=1)
    np.testing.assert_allclose(opened.select(unit="subword")[0], vectors, atol=1e-3)
    texts, ends = opened.texts, np.ravel(model.generation_config.eos_token_id)
    assert texts["stop_reason"].tolist() == ["stop" if reply[-1] in ends else "length" for reply in replies]
    assert texts["prompt"].tolist() == PROMPTS
    decoded = (tokenizer.decode(reply, skip_special_tokens=True).replace("\0", "\ufffd") for reply in replies)
    assert [text.rstrip("\ufffd") for text in decoded] == texts["reply"].tolist()
    assert (texts["reply_id"].nunique(), texts["prompt_id"].nunique()) == (5, 4)
    if kind == "chats":
        assert ids_by_text(opened, "role == 'assistant' and last_turn and turn == 1") == ids_by_text(
            opened, "generated and not special"
        )
        assert set(texts["stop_reason"]) == {"stop", "length"}


def test_a_reply_has_its_own_seed_whatever_its_batch_and_the_right_distribution(tiny, tmp_path):
    settings = {"max_new_tokens": 6, "temperature": 1.0, "samples": 3, "layers": 0}
    together = generate(tiny("gpt2"), PROMPTS[:4], tmp_path / "a", **settings).texts
    alone = generate(tiny("gpt2"), PROMPTS[3:1:-1], tmp_path / "b", batch_tokens=1, **settings).texts
    assert alone["reply"].tolist() == together.set_index("reply_id")["reply"][alone["reply_id"]].tolist()
    assert together["reply"].nunique() == 12
    assert not set(generate(tiny("gpt2"), PROMPTS[:4], tmp_path / "c", seed=1, **settings).texts["reply"]) & set(
        together["reply"]
    )
    many = generate(
        tiny("gpt2"), ["The cat"], tmp_path / "d", max_new_tokens=1, temperature=0.3, top_p=0.7, samples=1000, layers=0
    )
    plain = Hooked(tiny("gpt2"))
    shares, ids = (plain.logprobs(plain.ids("The cat"))[-1].detach() / 0.3).softmax(0).sort(descending=True)
    kept = shares.cumsum(0) - shares < 0.7
    drawn = np.bincount(np.ravel(ids_by_text(many, "generated")), minlength=700) / 1000
    assert drawn[ids[kept]].sum() == pytest.approx(1)
    np.testing.assert_allclose(drawn[ids[kept]], shares[kept] / shares[kept].sum(), atol=0.045)


def test_it_resumes_repeats_and_appends(tiny, store, tmp_path, monkeypatch):
    settings, real, asked = {"max_new_tokens": 5, "temperature": 1.0, "batch_tokens": 16}, generating._generate, []

    def counted(sampling, runner, requests):
        asked.extend(requests)
        if len(asked) > 3 and not store.joinpath("zarr.json").exists() and cuts_short:
            del asked[-len(requests) :]
            raise KeyboardInterrupt
        return real(sampling, runner, requests)

    expected = generate(tiny("gpt2"), PROMPTS, tmp_path / "whole", samples=2, **settings).texts.set_index("reply_id")[
        "reply"
    ]
    monkeypatch.setattr(generating, "_generate", counted)
    cuts_short = True
    with pytest.raises(KeyboardInterrupt):
        generate(tiny("gpt2"), PROMPTS, store, **settings)
    cuts_short = False
    generate(tiny("gpt2"), PROMPTS, store, **settings)
    before = snapshot(store)
    generate(tiny("gpt2"), PROMPTS, store, **settings)
    assert (len(asked), snapshot(store), (store / ".replies").exists()) == (5, before, False)
    with pytest.raises(ActstoreError, match="--append"):
        generate(tiny("gpt2"), PROMPTS, store, samples=2, **settings)
    with pytest.raises(ActstoreError, match="other weights"):
        generate(tiny("gpt2", 1), PROMPTS, store, samples=2, append=True, **settings)
    for _ in range(2):
        opened = generate(tiny("gpt2"), PROMPTS, store, samples=2, append=True, **settings)
    assert (len(asked), verify_store(store).ok) == (10, True)
    assert opened.texts.set_index("reply_id")["reply"].to_dict() == expected.to_dict()
    assert "".join(opened.select(unit="subword", where="text == 6 and not generated")["string"].values) == PROMPTS[1]
    assert len(opened.select(unit="subword", where="string == ' walked'")["token"]) == sum(
        "walked" in t for t in opened.select(unit="subword")["string"].values
    )
    part = copy_store(store, tmp_path / "part", where="sample == 1")
    assert ids_by_text(part, "generated") == ids_by_text(opened, "generated")[5:]


@pytest.mark.slow
def test_workers_write_the_same_replies(tiny, tmp_path):
    settings = {"max_new_tokens": 5, "temperature": 1.0, "samples": 2}
    here, there = (generate(tiny("gpt2"), PROMPTS, tmp_path / str(n), workers=n, **settings) for n in (None, 2))
    assert ids_by_text(here) == ids_by_text(there)
    np.testing.assert_allclose(here.select(unit="subword"), there.select(unit="subword"), atol=1e-4)


def test_steered_replies_equal_plain_hooks_and_stand_beside_the_plain_ones(tiny, store):
    plain, vector = Hooked(tiny("gpt2")), torch.linspace(-3, 3, WIDTH)
    generate(tiny("gpt2"), PROMPTS[:3], store, max_new_tokens=8)
    settings = {"max_new_tokens": 8, "name": "steered", "append": True}
    opened = generate(tiny("gpt2"), PROMPTS[:3], store, edits=[Add(vector, 1, where="generated")], **settings)
    with plain.changing("resid", [1], lambda x: x + vector if x.shape[1] == 1 else x):
        expected = [plain_generate(plain.model, plain.ids(text), 8) for text in PROMPTS[:3]]
    ids = ids_by_text(opened, model="steered")
    assert ids[3:] == expected != ids[:3]
    assert opened.texts["generated_by"].tolist() == ["gpt2"] * 3 + ["steered"] * 3
    generate(tiny("gpt2"), PROMPTS[:3], store, max_new_tokens=8)
    both = opened.select(["gpt2", "steered"], layers=1, unit="subword")
    np.testing.assert_allclose((both[1] - both[0])[0], np.outer(both["generated"], vector), atol=1e-4)
    with pytest.raises(ActstoreError, match="cannot name form"):
        generate(tiny("gpt2"), PROMPTS, store, edits=[Add(vector, 1, where="form == 'a'")], **settings)
    with pytest.raises(ActstoreError, match="other edits"):
        generate(tiny("gpt2"), PROMPTS[:3], store, edits=[Add(-vector, 1)], **settings)


def test_replies_are_exported_labelled_and_probed_by_prompt(tiny, sample, store, tmp_path, notices):
    prompts, file = tmp_path / "prompts.txt", tmp_path / "replies.csv"
    prompts.write_text("\n".join(["=1+1", *(text[:25] for text in sample.texts["text"][:29])]))
    writing = f"generate --model {tiny('gpt2')} --data {prompts} --store {store} --max-new-tokens 4"
    writing += " --temperature 1 --samples 4"
    for command in (f"{writing} --dry-run", writing, f"query {store} --out {file}"):
        assert store.exists() == command.startswith("query")
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
    table = pd.read_csv(file, lineterminator="\n").assign(Rude=np.arange(120) % 3 == 0)
    assert (list(table)[:3], table["prompt"][0]) == (["reply_id", "prompt", "reply"], "'=1+1")
    table.sample(frac=1, random_state=0)[["reply_id", "Rude"]].to_csv(tmp_path / "labels.csv", sep=";", index=False)
    annotate(store, tmp_path / "labels.csv")
    assert open_store(store).texts["rude"].tolist() == table["Rude"].tolist()
    examples = fit_probes(store, "rude", layers=1, where="generated").examples
    assert examples.groupby(examples["text"] // 4)["split"].nunique().max() == 1
    with pytest.raises(ActstoreError, match="different labels"):
        annotate(store, pd.DataFrame({"reply_id": table["reply_id"][0], "kind": [1, 2]}))
    with pytest.raises(SystemExit, match="may hold labels"):
        main(["query", str(store), "--out", str(file)])
    extract_activations(tiny("bert"), None, store)
    assert "this model reads their text" in notices.text


def test_an_empty_reply_is_kept_and_counted(tiny, store, notices):
    model = AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([1]), 99))
    opened = generate(model, PROMPTS[:2], store)
    assert (opened.texts["reply"].tolist(), ids_by_text(opened, "generated")) == (["", ""], [[1], [1]])
    assert "2 of 2 replies are empty" in notices.text


@pytest.mark.parametrize(
    ("family", "prompts", "settings", "message"),
    [
        ("bert", PROMPTS, {}, "cannot generate"),
        ("gpt2", ["cat " * 100], {}, "Prompt 0 has .* limit of 128"),
        ("gpt2", PROMPTS, {"samples": 2}, "need a --temperature"),
        ("gpt2", [[{"role": "assistant", "tool_calls": [{"name": "f"}]}]], {}, "ends with a tool call"),
        ("gpt2", PROMPTS, {"layers": 9}, "no resid layer 9"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused_before_the_model_loads(family, prompts, settings, message, tiny, store, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ActstoreError, match=message):
        generate(tiny(family), prompts, store, **settings)
    assert not store.exists()


def as_a_server_gives(form, prompt, reply, tokenizer):
    text, chat = tokenizer.decode(reply, skip_special_tokens=True), [{"role": "user", "content": "Why not"}]
    choice = {"index": 0, "token_ids": reply, "finish_reason": "stop", "stop_reason": None}
    return {
        "flat": {"prompt_token_ids": prompt, "token_ids": reply},
        "with messages": {"messages": chat, "prompt_token_ids": prompt, "token_ids": reply, "reply": text},
        "chat": {
            "id": "c",
            "usage": {},
            "prompt_token_ids": prompt,
            "choices": [{**choice, "message": {"content": text}}],
        },
        "completion": {"id": "c", "choices": [{**choice, "text": text, "prompt_token_ids": prompt}]},
        "offline": {
            "prompt": tokenizer.decode(prompt),
            "prompt_token_ids": prompt,
            "outputs": [{**choice, "text": text}],
        },
    }[form]


@pytest.mark.parametrize("form", ["flat", "with messages", "chat", "completion", "offline"])
def test_replies_made_elsewhere_are_read_as_their_ids(form, chatty, write, store):
    tokenizer = AutoTokenizer.from_pretrained(chatty)

    def letter_by_letter(text):
        return [id for letter in text for id in tokenizer(letter)["input_ids"]]

    prompt = [
        *tokenizer("<s>user\nWhy")["input_ids"],
        *letter_by_letter(" not"),
        *tokenizer("</s><s>assistant\n")["input_ids"],
    ]
    reply = [*letter_by_letter("the café"), 1]
    record = {**as_a_server_gives(form, prompt, reply, tokenizer), "lies": 1}
    data = write("r.jsonl", json.dumps(record))
    if form == "flat":
        data = write("r.csv", pd.DataFrame([record]).to_csv(index=False))
    opened = extract_activations(chatty, data, store, final_norm=True)
    assert (ids_by_text(opened), ids_by_text(opened, "generated")) == ([prompt + reply], [reply])
    assert opened.select(unit="subword", where="generated")["string"].values.tolist() == [*"the caféé", ""]
    assert opened.texts[["reply", "lies"]].values.tolist() == [["the café", 1]]
    last_word = opened.select(where="form == 'café'")[0, :, 0]
    assert relative_error(last_word, Plain(chatty).hidden_states(prompt + reply)[:, -2]) < 1e-3
    if form == "with messages":
        assert tokenizer.decode(ids_by_text(opened, "role == 'user'")[0]) == "Why not"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "A", "token_ids": [5, 700]}, "line 1: the id 700 is outside"),
        ({"prompt": "A", "token_ids": "five"}, "list of whole numbers"),
        ({"prompt": "A", "token_ids": [50, 60], "text": "Hello"}, "They are another's"),
        ({"prompt": "The cat sat down", "prompt_token_ids": [50, 60], "token_ids": [5]}, "do not spell that prompt"),
    ],
    ids=range(4),
)
def test_ids_of_another_model_are_refused(record, message, tiny, write, store):
    with pytest.raises(ActstoreError, match=message):
        extract_activations(tiny("gpt2"), write("r.jsonl", json.dumps(record)), store)
    assert not store.exists()


def replies_of(model, store, prompts=PROMPTS[:2], **settings):
    settings |= {"tokenizer": byte_level_tokenizer(), "name": "m", "layers": 1, "max_new_tokens": 4}
    return generate(model, prompts, store, **settings).texts[["reply_id", "prompt", "reply"]].values.tolist()


def test_a_removed_models_replies_are_its_own_and_no_others(store, tmp_path):
    model, other = tiny_model("gpt2"), tiny_model("gpt2", 1)
    first = replies_of(model, store)
    remove_model(store, "m")
    with pytest.raises(ActstoreError, match="from another model"):
        replies_of(other, store)
    reconfigured = tiny_model("gpt2")
    reconfigured.lm_head.register_forward_hook(lambda _module, _inputs, logits: -logits)
    with pytest.raises(ActstoreError, match="writes other replies"):
        replies_of(reconfigured, store, append=True)
    assert replies_of(model, store) == first
    remove_model(store, "m")
    extract_activations(other, None, store, name="m", layers=1, tokenizer=byte_level_tokenizer())
    assert replies_of(other, store, append=True) == first + replies_of(other, tmp_path / "fresh")


def test_replies_of_the_second_release_count_while_their_model_is_stored(store, monkeypatch):
    with monkeypatch.context() as old:
        old.setattr(layout, "VERSION", "0.1.0")
        old.setattr(ReplyRequests, "reply_ids", lambda samples, _: {each.key: each.key for each in samples.requests})
        first = replies_of(tiny_model("gpt2"), store)
    assert replies_of(tiny_model("gpt2"), store) == first
    assert len(replies_of(tiny_model("gpt2"), store, PROMPTS[:3], append=True)) == 3
    remove_model(store, "m")
    assert len(replies_of(tiny_model("gpt2", 1), store, append=True)) == 5


def test_two_commands_at_once_store_a_reply_once(store, monkeypatch):
    model, real = tiny_model("gpt2"), _Generation._generate_missing

    def overtaken(generation):
        written = real(generation)
        monkeypatch.undo()
        replies_of(tiny_model("gpt2"), store, PROMPTS[1:3], append=True)
        return written

    monkeypatch.setattr(_Generation, "_generate_missing", overtaken)
    rows = replies_of(model, store, PROMPTS[:2], append=True)
    assert [prompt for _, prompt, _ in rows] == [PROMPTS[1], PROMPTS[2], PROMPTS[0]]
    assert verify_store(store).ok


def test_an_edit_that_changes_no_reply_still_gets_replies_of_its_own(tiny, store):
    plain = {"max_new_tokens": 3, "layers": 1}
    steered = {**plain, "edits": [Add(np.ones(WIDTH), 1, strength=1e-6)], "name": "steered"}
    first_ids = generate(tiny("gpt2"), PROMPTS[:2], store, **plain).texts["reply_id"].tolist()
    generate(tiny("gpt2"), PROMPTS[:2], store, append=True, **steered)
    generate(tiny("gpt2"), PROMPTS[:2], store, append=True, **steered)
    texts = generate(tiny("gpt2"), PROMPTS[:2], store, **plain).texts
    assert texts["text"][:2].tolist() == texts["text"][2:].tolist()
    assert texts["generated_by"].tolist() == ["gpt2", "gpt2", "steered", "steered"]
    assert texts["reply_id"][:2].tolist() == first_ids
    assert texts["reply_id"].nunique() == 4


def test_another_generation_config_writes_its_own_replies(store):
    model = tiny_model("gpt2")
    first = replies_of(model, store, PROMPTS[:2])
    model.generation_config.suppress_tokens = list(range(2, 690))
    with pytest.raises(ActstoreError, match="--append"):
        replies_of(model, store, PROMPTS[:2])
    both = replies_of(model, store, PROMPTS[:2], append=True)
    assert both[:2] == first
    assert [row[1:] for row in both[2:]] == [row[1:] for row in replies_of(model, f"{store}.fresh", PROMPTS[:2])]
    assert [row[1:] for row in both[2:]] != [row[1:] for row in first]


def test_a_named_model_and_the_same_one_loaded_share_their_replies(chatty, store):
    settings = {"max_new_tokens": 3, "layers": 1, "name": "m"}
    first = generate(chatty, PROMPTS[:2], store, **settings).texts["reply_id"].tolist()
    loaded = AutoModelForCausalLM.from_pretrained(chatty)
    assert generate(loaded, PROMPTS[:2], store, **settings).texts["reply_id"].tolist() == first


def test_a_prompt_that_an_edit_now_applies_to_is_answered_again(tiny, store):
    vector = np.random.default_rng(0).normal(size=WIDTH)
    edits = [Add(vector, 1, strength=50, where="steer == 'yes'")]
    settings = {"max_new_tokens": 3, "layers": 1, "edits": edits, "name": "steered"}
    plain, steered = (pd.DataFrame({"text": PROMPTS[:2], "steer": steer}) for steer in (["yes", "no"], ["no", "yes"]))
    first = generate(tiny("gpt2"), plain, store, **settings).texts["text"].tolist()
    both = generate(tiny("gpt2"), steered, store, append=True, **settings).texts["text"].tolist()
    fresh = generate(tiny("gpt2"), steered, f"{store}.fresh", **settings).texts["text"].tolist()
    assert fresh != first
    assert both == first + fresh


def test_a_generation_config_holds_for_each_reply_as_if_it_were_alone(store):
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer()
    starts = [tokenizer(prompt)["input_ids"] for prompt in PROMPTS[:4]]
    free = [plain_generate(model, ids, 8)[len(ids) :] for ids in starts]
    stop_string = next(text for text in map(tokenizer.decode, free[0][3:]) if text.isascii() and text.strip())
    model.generation_config.update(stop_strings=[stop_string], min_new_tokens=2, eos_token_id=free[1][0])
    fourth = model.generate(torch.tensor([starts[3]]), max_new_tokens=7, tokenizer=tokenizer)[
        0, len(starts[3]) :
    ].tolist()
    own_end = next(token for token in fourth if token not in fourth[:2])
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(own_end)
    opened = generate(model, PROMPTS[:4], store, tokenizer=tokenizer, max_new_tokens=8, layers=1)
    options = {"eos_token_id": [free[1][0], own_end], "tokenizer": tokenizer, "max_new_tokens": 8}
    expected = [
        model.generate(torch.tensor([ids]), do_sample=False, **options)[0, len(ids) :].tolist() for ids in starts
    ]
    assert ids_by_text(opened, "generated") == expected
    assert (len(expected[0]) < 8, len(expected[1]) > 1, expected[3][-1]) == (True, True, own_end)
    assert opened.texts["stop_reason"].tolist()[0:4:3] == ["stop", "stop"]


@pytest.mark.parametrize("where", ["last or generated", "role == 'assistant'"])
def test_steering_chooses_the_same_tokens_while_writing_and_in_the_store(where, store):
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer(chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": tokenizer.convert_ids_to_tokens(range(270, 600, 2))})
    model.lm_head.weight.data[270:600:2] *= 1.3
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    chats = [[{"role": "user", "content": "Why?"}], [{"role": "user", "content": "So"}]]
    chats[1].append({"role": "assistant", "content": "It"})
    edits = [Add(vector, 1, where=where)]
    opened = generate(model, chats, store, tokenizer=tokenizer, max_new_tokens=12, edits=edits, name="steered")
    assert opened.select(unit="subword", where="generated and special").sizes["token"]
    assert opened.texts["prompt"].tolist() == ["Why?", "So\n\nIt"]
    assert ids_by_text(opened, "last_turn and not generated") == [[], tokenizer("It")["input_ids"]]
    for text, (ids, reply) in enumerate(zip(ids_by_text(opened), ids_by_text(opened, "generated"), strict=True)):
        positions = opened.select(unit="subword", where=f"text == {text} and ({where})")["position"].values
        start = len(ids) - len(reply)
        if where == "last or generated":
            assert positions.tolist() == list(range(start - 1, len(ids)))
        steering = torch.zeros(len(ids), WIDTH).index_put_((torch.tensor(positions).long(),), vector)
        with torch.no_grad(), model.model.layers[0].register_forward_hook(lambda *call, s=steering: call[2] + s):
            assert model(torch.tensor([ids])).logits[0, start - 1 : -1].argmax(1).tolist() == reply
