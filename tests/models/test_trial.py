"""In 16 bits, the trial catches leaks between texts, and does not take rounding for one."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.models.memory.capacity import Workload
from actstore.models.opening import open_model
from actstore.models.settings import ModelSettings
from actstore.models.sources import CallersModel
from tests.support.models import byte_level_tokenizer, tiny_config, tiny_model
from tests.support.rounding import LEAKS, SUMMING_ORDERS, imitate_summing_order, plant_leak

REAL = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "float16"),
    ("EleutherAI/pythia-70m", "float16"),
    ("EleutherAI/pythia-70m", "bfloat16"),
    ("openai-community/gpt2", "bfloat16"),
    ("google-bert/bert-base-uncased", "bfloat16"),
]
PUBLISHED = ["ud/en_ewt/en_ewt-ud-dev.conllu.gz", "geometry_of_truth/cities.csv.gz"]


def trial_of(model, tokenizer, corpus, components=("resid", "attn")):
    source = CallersModel(model, ModelSettings(), tokenizer)
    alignment = source.align(corpus)
    with open_model(source, Workload(source.architecture.width, 0)) as opened:
        return opened.run_trial(source.windows(alignment), np.arange(len(alignment.tokens)), components=components)


def packs(*arguments, **options):
    return bool(trial_of(*arguments, **options).allowed_batching.pack_widths)


def load(name, dtype, order):
    model = transformers.AutoModel.from_pretrained(name, dtype=getattr(torch, dtype))
    return imitate_summing_order(model, order), transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def few(sample):
    return load_corpus(sample, limit=20)


@pytest.mark.parametrize(("dtype", "order"), [("float16", "split sums"), ("bfloat16", "one sum")])
def test_rounding_in_pythia_leaves_batching_on_and_lets_a_store_be_added_to(dtype, order, few, store):
    model, tokenizer = load("EleutherAI/pythia-70m", dtype, order)
    assert packs(model, tokenizer, few)
    extract_activations(model, few, store, tokenizer=tokenizer, components="attn", limit=12)
    imitate_summing_order(model, "rounded split sums")
    opened = extract_activations(model, None, store, tokenizer=tokenizer, components="resid")
    assert set(opened.info()["models"]["pythia-70m"]["components"]) == {"attn", "resid"}


@pytest.mark.parametrize("block", [0, 2])
@pytest.mark.parametrize("leak", LEAKS)
def test_a_planted_leak_is_caught(leak, block, few):
    model = imitate_summing_order(tiny_model("llama").bfloat16(), "rounded split sums")
    with plant_leak(model, leak, block):
        assert not packs(model, byte_level_tokenizer(), few, ["resid"])
    assert packs(model, byte_level_tokenizer(), few)


@pytest.mark.parametrize("seed", range(3))
def test_experts_may_round_by_their_load_but_may_not_leak(seed, few):
    torch.manual_seed(seed)
    config = tiny_config("llama", model_type="mixtral", num_local_experts=8, initializer_range=0.05)
    model = imitate_summing_order(transformers.AutoModel.from_config(config).bfloat16(), "rounded split sums")
    assert packs(model, byte_level_tokenizer(), few)
    with plant_leak(model, "previous token", 0, size=0.03):
        assert not packs(model, byte_level_tokenizer(), few, ["resid"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), REAL)
def test_real_models_pass_in_any_summing_order_and_fail_with_any_leak(name, dtype, corpora):
    model, tokenizer = load(name, dtype, "one sum")
    texts = [load_corpus(data, limit=200) for data in (SAMPLE, *(corpora / path for path in PUBLISHED))]
    for order, corpus in itertools.product(SUMMING_ORDERS, texts):
        assert packs(imitate_summing_order(model, order), tokenizer, corpus), (order, corpus.name)
    for leak, block in itertools.product(LEAKS, (0, model.config.num_hidden_layers // 2)):
        with plant_leak(model, leak, block):
            assert not packs(model, tokenizer, texts[1], ["resid"]), (leak, block)
