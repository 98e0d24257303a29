"""An append takes the stored model's settings, and an error names the flag that is lacking."""

import pytest
import transformers

from actstore import ActstoreError
from actstore.extract import estimate_extraction, extract_activations
from tests.support.data import assert_same_selection
from tests.support.models import byte_level_tokenizer, save_tiny, tiny_model

TEXTS = ["The cat sat on the old mat and slept there all day.", "She ran home.", "Rivers flow to the sea."]
SETTINGS = [
    {"final_norm": True, "bos": True, "max_length": 8},
    {"unit": "word", "pool": "mean", "where": "form != 'the'", "dtype": "float16", "spacing": "words"},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_append_without_flags_equals_one_extraction_with_them(settings, is_loaded, tiny, store, tmp_path, notices):
    model, named = (tiny_model("gpt2"), {"tokenizer": byte_level_tokenizer()}) if is_loaded else (tiny("gpt2"), {})
    at_once = extract_activations(model, TEXTS, tmp_path / "whole.zarr", **named, **settings)
    extract_activations(model, TEXTS[:1], store, **named, **settings)
    assert estimate_extraction(model, TEXTS[1:], store, append=True, **named).tokens
    appended = extract_activations(model, TEXTS[1:], store, append=True, **named)
    assert_same_selection(appended.select(), at_once.select(), atol=1e-2 if "dtype" in settings else 1e-4)
    assert "Appending with the stored model's --" in notices.text


def test_checkpoints_inherit_from_their_own_run_and_not_from_the_untrained_model(store, tmp_path):
    for step in (1, 2):
        save_tiny(tmp_path / "run" / f"checkpoint-{step}", "gpt2", step)
    extract_activations(tmp_path / "run/checkpoint-1", TEXTS[:1], store, name="run@random", random_init=True)
    extract_activations(tmp_path / "run", None, store, bos=True)
    models = extract_activations(tmp_path / "run", TEXTS[1:], store, append=True).info()["models"]
    assert [model["recipe"]["bos"] for label, model in models.items() if "checkpoint" in label] == [True, True]


def test_other_settings_are_refused_with_the_flags_that_make_them_the_same(tiny, store):
    extract_activations(tiny("gpt2"), TEXTS[:1], store, final_norm=True, where="position > 0", layers=1)
    with pytest.raises(ActstoreError, match="give --where 'position > 0' --final-norm and leave out --bos") as refusal:
        extract_activations(tiny("gpt2"), None, store, bos=True, layers=2)
    assert "actstore remove" not in str(refusal.value)
    with pytest.raises(ActstoreError, match="give --final-norm"):
        extract_activations(tiny("gpt2"), TEXTS[1:], store, append=True, final_norm=False)


@pytest.mark.parametrize(
    ("model_type", "reads"),
    [
        ("vit", "images"),
        ("resnet", "images"),
        ("whisper", "sound"),
        ("clip", "images"),
        ("sam", "images"),
        ("encodec", "sound"),
        ("moonshine", "sound"),
    ],
)
def test_a_model_that_reads_no_text_is_refused_from_its_config(model_type, reads, store, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    with pytest.raises(ActstoreError, match=f"reads {reads}"):
        extract_activations(tmp_path / "model", TEXTS, store)


@pytest.mark.parametrize(
    ("backend", "component", "width"),
    [
        ("nnsight", "mlp.down_proj.input", 48),
        ("nnsight", "mlp.act_fn", 48),
        ("nnsight", "model.layers[1].self_attn.k_proj", 24),
        ("transformer-lens", "mlp.hook_post", 48),
    ],
)
def test_a_modules_values_are_costed_at_their_own_width(backend, component, width, tiny, store):
    estimate = estimate_extraction(tiny("llama"), TEXTS, store, backend=backend, components=component, layers=2)
    assert estimate.disk_bytes == estimate.tokens * width * 4
