import numpy as np
import pytest
import transformers

from actstore import ActstoreError
from actstore.corpus import load_corpus
from actstore.extract import extract_activations
from actstore.models.text.tokenising import tokenise
from tests.support.models import Plain, byte_level_tokenizer, relative_error, tiny_model

TEMPLATES = {
    "headers": "<s>{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}",
    "inline": "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    "dated": "Today is {{ strftime_now('%Y') }}. beta\n"
    "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}",
    "none": None,
}


def chat(*contents):
    return [{"role": ["user", "assistant"][turn % 2], "content": content} for turn, content in enumerate(contents)]


def said(store, model, where):
    return byte_level_tokenizer().decode(store.select(model, unit="subword", where=where)["token_id"].values).strip()


def test_models_with_different_templates_share_a_store(store):
    chats = [chat(" alpha assistant ", "beta", "user", "gamma delta")]
    for name, template in TEMPLATES.items():
        tokenizer = byte_level_tokenizer(adds_bos=True, chat_template=template)
        opened = extract_activations(tiny_model("llama"), chats, store, tokenizer=tokenizer, name=name, bos=True)
        assert said(opened, name, "role == 'assistant' and turn == 1") == "beta"
        assert said(opened, name, "turn == 0") == "alpha assistant"
        assert said(opened, name, "last_turn") == "gamma delta"
        assert said(opened, name, "lower == 'user'") == "user"
        tokens = opened.select(name, unit="subword")
        assert np.flatnonzero(tokens["token_id"] == 0).tolist() == [0]
        assert tokens["special"].values.tolist() == np.isin(tokens["token_id"], [0, 1]).tolist()
    assert opened.select(unit="text", where="role == 'assistant'", pool="mean").shape == (4, 4, 1, 32)


def test_a_template_that_drops_part_of_a_message(store):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["dated"])
    opened = extract_activations(
        tiny_model("llama"), [chat("a", "<think> beta </think> beta")], store, tokenizer=tokenizer
    )
    assert said(opened, None, "role == 'assistant'") == "beta"
    assert np.isnan(opened.select(layers=0).values[0, 0, :, 0]).tolist() == [False, True, True, True, False]


def test_the_assistant_mean_is_that_of_plain_transformers(tiny, store):
    tokenizer = byte_level_tokenizer(chat_template=TEMPLATES["headers"])
    settings = {"unit": "text", "pool": "mean", "where": "role == 'assistant'", "final_norm": True}
    opened = extract_activations(tiny("gpt2"), [chat("alpha", "beta gamma")], store, tokenizer=tokenizer, **settings)
    rendered = "<s>user\nalpha</s>assistant\nbeta gamma</s>"
    expected = Plain(tiny("gpt2")).pooled(rendered, rendered.index("beta"), len(rendered) - 4, "mean")
    assert relative_error(opened.select()[0, :, 0], expected) < 1e-4


def test_a_stock_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = tokenise(load_corpus([chat("alpha", "beta")]), tokenizer, "natural", tokenizer.bos_token_id).tokens
    assert tokens["token_id"].tolist() == tokenizer.apply_chat_template(chat("alpha", "beta"))["input_ids"]
    assert tokenizer.decode(tokens["token_id"][tokens["role"] == "assistant"].tolist()) == "beta"
    assert tokenizer.decode(tokens["token_id"][tokens["special"]].tolist()) == "<|im_start|><|im_end|>" * 3


def test_a_chat_that_the_template_refuses(store):
    tokenizer = byte_level_tokenizer(chat_template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ActstoreError, match="refuses chat 0: Roles must alternate"):
        extract_activations(tiny_model("llama"), [chat("a")], store, tokenizer=tokenizer)
