"""`encode`, against each library's own. No published autoencoder is used: these are small ones, trained here."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from actstore import ActstoreError, UnfinishedStoreError, open_store
from actstore.cli import main
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.models.autoencoders import loading
from actstore.models.autoencoders.hook_names import PLAINLY_ADDING, place_of
from actstore.probes import fit_probes, load_probe
from actstore.query import copy_store
from actstore.store import verify_store
from actstore.workflows import Monitor, encode, score
from actstore.workflows.autoencoders import inputs
from tests.support.architectures import TEXTS, build, by_hooks
from tests.support.models import byte_level_tokenizer, relative_error

WIDTH, FEATURES = 32, 96
MORE = ["A new text came later.", "So did this one, with the cats."]


@pytest.fixture(scope="module")
def extracted(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("encode") / "s.zarr"
    components = "resid,attn,mlp.input,mlp_out"
    extract_activations(tiny("gpt2"), SAMPLE, path, components=components, limit=60, bos=True, partition_rows=256)
    return path


@pytest.fixture
def store(extracted, tmp_path):
    return shutil.copytree(extracted, tmp_path / "s.zarr")


def rows_of(store, component="resid", layer=2, model="gpt2", **selection):
    return torch.tensor(open_store(store).select(model, component, layer, unit="subword", **selection).values[0, 0])


def trained(module, predict, rows, targets=None, steps=60):
    optimiser = torch.optim.Adam(module.parameters(), lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        (predict(rows) - (rows if targets is None else targets)).square().mean().backward()
        optimiser.step()
    return module


def sae_lens_sae(kind="TopKSAE", hook_name="blocks.1.hook_resid_post", metadata=(), d_in=WIDTH, **settings):
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    described = SAEMetadata(**{"hook_name": hook_name, "model_name": "gpt2-small", **dict(metadata)})
    settings |= {"k": 12} if "TopK" in kind else {}
    config = getattr(sae_lens, f"{kind}Config")(d_in=d_in, d_sae=FEATURES, metadata=described, **settings)
    return getattr(sae_lens, kind)(config)


def sparsify_coder(**settings):
    from sparsify import SparseCoder, SparseCoderConfig

    torch.manual_seed(0)
    return SparseCoder(WIDTH, SparseCoderConfig(num_latents=FEATURES, k=12, **settings))


def sparsify_features(coder, rows):
    with torch.no_grad():
        strengths, columns, _ = coder.encode(rows)
    return torch.zeros(len(rows), FEATURES).scatter(1, columns, strengths)


def variance_explained(store, name="sae"):
    return open_store(store).info()["models"][name]["provenance"]["autoencoder"]["variance_explained"]


@pytest.mark.parametrize(
    ("kind", "settings"), [("TopKSAE", {}), ("JumpReLUSAE", {"normalize_activations": "layer_norm"})]
)
def test_the_features_are_sae_lens_own(kind, settings, store, tmp_path, notices):
    rows, ordinary = rows_of(store), rows_of(store, where="not special")
    sae = sae_lens_sae(kind, **settings)
    trained(sae, sae, ordinary).save_model(tmp_path / "sae")
    with pytest.raises(SystemExit) as stop:
        main(["encode", str(store), "--sae", str(tmp_path / "sae"), "--name", "sae"])
    assert not stop.value.code
    with torch.no_grad():
        np.testing.assert_allclose(rows_of(store, model="sae"), sae.encode(rows), atol=1e-4)
        unexplained = (sae(ordinary) - ordinary).square().sum() / (ordinary - ordinary.mean(0)).square().sum()
    assert variance_explained(store) == pytest.approx(1 - float(unexplained), abs=1e-4)
    assert f"variance explained is {1 - float(unexplained):.1%}" in notices.text
    assert "Warning" not in notices.text
    assert open_store(store).info()["models"]["sae"]["components"]["resid"]["sparse"]
    assert verify_store(store).ok


@pytest.mark.parametrize(
    ("hook", "settings", "reads", "predicts"),
    [
        ("h.1", {"activation": "groupmax"}, "resid", "resid"),
        ("h.1.mlp", {"transcode": True, "skip_connection": True}, "mlp.input", "mlp_out"),
    ],
)
def test_the_features_are_sparsify_own(hook, settings, reads, predicts, store, tmp_path):
    rows, targets = (rows_of(store, name, where="not special") for name in (reads, predicts))
    coder = sparsify_coder(**settings)
    trained(coder, lambda rows: coder(rows).sae_out, rows, targets).save_to_disk(tmp_path / "run" / hook)
    encode(store, tmp_path / "run" / hook, name="sae")
    expected = sparsify_features(coder, rows_of(store, reads))
    np.testing.assert_allclose(rows_of(store, model="sae"), expected, atol=1e-4)
    assert variance_explained(store) == pytest.approx(1 - coder(rows, targets).fvu.item(), abs=1e-4)


@pytest.mark.slow
def test_heads_centring_and_transcoders_of_sae_lens(store):
    centring = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    resid, heads = rows_of(store, layer=1), rows_of(store, "attn")
    transcoding = {"metadata": {"hook_name_out": "blocks.1.hook_mlp_out"}, "d_out": 32, "apply_b_dec_to_input": False}
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        centred = sae_lens_sae(hook_name="blocks.1.hook_resid_pre", metadata=centring)
    cases = {
        "centred": (centred, 1, resid - resid.mean(1, keepdim=True)),
        "z": (sae_lens_sae(hook_name="blocks.1.attn.hook_z", reshape_activations="hook_z"), 2, heads.view(-1, 4, 8)),
        "head": (sae_lens_sae("GatedSAE", "blocks.1.attn.hook_z", {"hook_head_index": 2}, 8), 2, heads[:, 16:24]),
        "skip": (sae_lens_sae("SkipTranscoder", "blocks.1.mlp.hook_in", **transcoding), 2, rows_of(store, "mlp.input")),
    }
    for name, (sae, layer, rows) in cases.items():
        encode(store, sae, name=name)
        np.testing.assert_allclose(rows_of(store, layer=layer, model=name), sae.encode(rows).detach(), atol=1e-4)
        assert variance_explained(store, name) is not None


@pytest.mark.slow
def test_a_wrong_layer_or_a_missing_bos_is_noticed(store, tiny, notices):
    sae = sae_lens_sae(metadata={"prepend_bos": True})
    trained(sae, sae, rows_of(store))
    encode(store, sae, name="wrong", component="attn")
    assert "not on attn layer 2" in notices.text
    assert "little variance explained" in notices.text
    assert "BOS" not in notices.text
    extract_activations(tiny("gpt2"), None, store, name="bare", layers=2, unit="word")
    words = encode(store, sae, name="sae", model="bare").select("sae").values[0, 0]
    assert "begin with a BOS" in notices.text
    expected = sae.encode(torch.tensor(open_store(store).select("bare").values[0, 0]))
    np.testing.assert_allclose(words, expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_it_resumes_and_follows_appends_and_copies(store, tiny, tmp_path, monkeypatch, notices):
    sae = sae_lens_sae()
    features, encoded = inputs.Encoder.features, []

    def counting(self, rows):
        if len(encoded) == 2 and not counting.has_failed:
            counting.has_failed = True
            raise OSError("interrupted")
        encoded.append(len(rows))
        return features(self, rows)

    counting.has_failed = False
    monkeypatch.setattr(inputs.Encoder, "features", counting)
    with pytest.raises(OSError, match="interrupted"):
        encode(store, sae, name="sae")
    with pytest.raises(UnfinishedStoreError, match="same encode command"):
        rows_of(store, model="sae")
    encode(store, sae, name="sae")
    extract_activations(tiny("gpt2"), MORE, store, append=True)
    with pytest.raises(UnfinishedStoreError, match="encode command again"):
        rows_of(store, model="sae")
    encode(store, sae, name="sae")
    encode(store, sae, name="sae")
    assert "nothing to do" in notices.text
    assert sum(encoded) == len(rows_of(store))  # each row once
    np.testing.assert_allclose(rows_of(store, model="sae"), sae.encode(rows_of(store)).detach(), atol=1e-4)
    assert verify_store(store).ok

    copied = tmp_path / "copy.zarr"
    copy_store(store, copied, where="text >= 30")
    extract_activations(tiny("gpt2"), ["And a last one."], copied, append=True)
    encode(copied, sae, name="sae")
    np.testing.assert_allclose(rows_of(copied, model="sae"), sae.encode(rows_of(copied)).detach(), atol=1e-4)


def test_a_probe_of_features_scores_new_text_and_watches_a_model(store, tiny, sample, tmp_path):
    opened = encode(store, sparsify_coder(), name="sae", layer=2)
    fit_probes(opened, "upos", out=tmp_path / "r", model="sae", positive="NOUN", control="none")
    text = sample.texts["text"][0]
    stored = score(tmp_path / "r", opened, unit="subword", where="text == 0")["score"]
    np.testing.assert_allclose(score(tmp_path / "r", [text], unit="subword")["score"], stored, atol=1e-3)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    with Monitor(load_probe(tmp_path / "r"), model) as monitor, torch.no_grad():
        model(torch.tensor([[0, *byte_level_tokenizer()(text)["input_ids"]]]))
    np.testing.assert_allclose(monitor.scores[0, 1:], stored, atol=1e-3)
    with pytest.raises(ActstoreError, match="different autoencoder"):
        score(tmp_path / "r", [text], sae=sparsify_coder(activation="groupmax"))

    shutil.rmtree(store / "models/sae")
    encode(store, sparsify_coder(activation="groupmax"), name="sae", layer=2)
    with pytest.raises(ActstoreError, match="no model with the weights"):
        score(tmp_path / "r", open_store(store))


def test_a_folder_on_the_hub_is_downloaded_alone(store, tmp_path, monkeypatch):
    sparsify_coder().save_to_disk(tmp_path / "snapshot/h.0")
    (tmp_path / "snapshot/config.json").write_text(json.dumps({"model": "someone/llama"}))
    asked = []

    def download(repository, allow_patterns):
        asked.append((repository, allow_patterns))
        return tmp_path / "snapshot"

    monkeypatch.setattr(loading.huggingface_hub, "snapshot_download", download)
    with pytest.raises(ActstoreError, match="trained on someone/llama, not on gpt2"):
        encode(store, "owner/saes/h.0", name="sae")
    assert encode(store, "owner/saes/h.0", name="sae", any_model=True).select("sae")["layer"].values.tolist() == [1]
    assert asked[0][0] == "owner/saes"
    assert all(pattern.startswith("h.0/") or pattern == "config.json" for pattern in asked[0][1])


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: sae_lens_sae(d_in=48), {}, "width 48, and those of gpt2's resid have 32"),
        (lambda: sae_lens_sae(metadata={"model_name": "gemma-2-2b"}), {}, "trained on gemma-2-2b, not on gpt2"),
        (lambda: sae_lens_sae(hook_name="blocks.0.mlp.hook_post"), {}, "--components mlp_hidden --layers 1"),
        (lambda: sae_lens_sae(hook_name="blocks.0.ln2.hook_normalized"), {}, "--backend transformer-lens"),
        (lambda: sae_lens_sae("BatchTopKTrainingSAE"), {}, "depend on the batch"),
        (sae_lens_sae, {"name": "gpt2"}, "already holds gpt2"),
        (sparsify_coder, {}, "does not say what it reads"),
        (lambda: torch.nn.Linear(32, 96), {}, "Cannot encode with a Linear"),
        (lambda: "./nowhere", {}, "no folder ./nowhere"),
        (lambda: ".", {}, "holds no autoencoder"),
    ],
)
def test_an_autoencoder_that_does_not_fit_is_refused(make, settings, message, extracted):
    with pytest.raises(ActstoreError, match=message):
        encode(extracted, make(), **{"name": "sae", **settings})
    assert open_store(extracted).models == ["gpt2"]


@pytest.mark.slow
def test_pooled_rows_and_a_final_norm_are_refused(tiny, tmp_path):
    for name, settings, message in (
        ("pooled", {"unit": "word", "pool": "mean"}, "reads single tokens"),
        ("normed", {"final_norm": True}, "before the final norm"),
    ):
        extract_activations(tiny("gpt2"), MORE, tmp_path / "s.zarr", name=name, layers=3, **settings)
        with pytest.raises(ActstoreError, match=message):
            encode(tmp_path / "s.zarr", sae_lens_sae(hook_name="blocks.2.hook_resid_post"), name="sae", model=name)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", PLAINLY_ADDING)
def test_the_families_whose_modules_add_plainly_do(model_type, tmp_path):
    model = build(model_type)
    settings = {"tokenizer": byte_level_tokenizer(), "name": "m", "components": "attn_out,mlp_out"}
    opened = extract_activations(model, TEXTS, tmp_path / "s.zarr", **settings)
    for component, ending in (("mlp_out", r"[0-9]\.mlp"), ("attn_out", r"[0-9]\.(attn|self_attn|attention)")):
        stored = opened.select("m", component, unit="subword")[0]
        assert relative_error(stored, by_hooks(model, ending, "output")) < 1e-4
    assert place_of("layers.0.mlp", model_type).components[0] == "mlp_out"
    assert place_of("layers.0.mlp", "gemma2").components[0] == "mlp"


@pytest.mark.slow
def test_an_autoencoder_from_sparsify_own_trainer_finds_its_layer(store, tiny, tmp_path):
    from datasets import Dataset
    from sparsify import SparseCoderConfig, TrainConfig, Trainer

    tokenizer = byte_level_tokenizer()
    ids = tokenizer("<s>".join(open_store(store).texts["text"]))["input_ids"]
    windows = np.resize(ids, (1600, 24))
    config = TrainConfig(
        SparseCoderConfig(num_latents=FEATURES, k=12),
        batch_size=8,
        layers=[1],
        optimizer="adam",
        lr=0.02,
        lr_warmup_steps=1,
        log_to_wandb=False,
        save_dir=str(tmp_path),
        run_name="run",
    )
    dataset = Dataset.from_dict({"input_ids": windows}).with_format("torch")
    Trainer(config, dataset, transformers.AutoModel.from_pretrained(tiny("gpt2"))).fit()
    assert encode(store, tmp_path / "run/h.1", name="sae").select("sae")["layer"].values.tolist() == [2]
    encode(store, tmp_path / "run/h.1", name="wrong", layer=0)
    assert variance_explained(store) > 0.7 > variance_explained(store, "wrong")
