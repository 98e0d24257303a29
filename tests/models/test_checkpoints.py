import hashlib
import inspect
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.models.finding.names import SHORT_NAMES, step_of
from actstore.models.weights import loading
from actstore.probes import fit_probes
from actstore.report import write_report
from tests.support.models import Plain, byte_level_tokenizer, relative_error, save_tiny, tiny_model
from tests.support.servers import serving

STEPS = [2, 10, 100]


@pytest.fixture(scope="module")
def training_run(tmp_path_factory, sample):
    """As a trainer leaves it: the tokenizer once, beside the checkpoints."""
    folder, model, tokenizer = (
        tmp_path_factory.mktemp("runs") / "run",
        tiny_model("gpt2").train(),
        byte_level_tokenizer(),
    )
    tokenizer.save_pretrained(folder)
    ids = torch.tensor(tokenizer(" ".join(sample.texts["text"]))["input_ids"][:4096]).view(-1, 8, 32)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, STEPS[-1] + 1):
        model(ids[step % len(ids)], labels=ids[step % len(ids)]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step in STEPS:
            model.save_pretrained(folder / f"checkpoint-{step}")
    return folder


def test_local_checkpoints_are_ordered_by_step_loaded_in_turn_and_plotted(training_run, store, tmp_path, monkeypatch):
    alive, load = [], loading.load_weights

    def load_alone(*arguments, **options):
        assert not any(reference() is not None for reference in alive)
        model, absent = load(*arguments, **options)
        alive.append(weakref.ref(next(model.parameters())))
        return model, absent

    monkeypatch.setattr(loading, "load_weights", load_alone)
    opened = extract_activations(training_run, SAMPLE, store, final_norm=True)
    selection = opened.select(unit="subword", where="text == 0")
    assert selection.dims == ("model", "layer", "token", "dim")
    assert selection["step"].values.tolist() == STEPS
    assert selection["model"].values.tolist() == [f"run@checkpoint-{step}" for step in STEPS]
    byte_level_tokenizer().save_pretrained(training_run / "checkpoint-10")
    assert (
        relative_error(
            selection[1], Plain(training_run / "checkpoint-10").hidden_states(selection["token_id"].values.tolist())
        )
        < 1e-4
    )
    results = fit_probes(opened, "upos", out=tmp_path / "results", alpha=1)
    assert results.scores["step"].unique().tolist() == STEPS
    assert "Over training" in write_report(results).read_text()


def test_identical_checkpoints_draw_a_warning_that_names_both(tmp_path, store, notices):
    for step in (1, 2):
        save_tiny(tmp_path / "run" / f"checkpoint-{step}", "gpt2")
    extract_activations(tmp_path / "run", ["The cat sat."], store, revisions="checkpoint-*")
    assert "run@checkpoint-2 and run@checkpoint-1 have identical weights" in notices.text


def test_missing_weights_are_refused_and_not_made_up(tmp_path, store):
    config = save_tiny(tmp_path / "gpt2", "gpt2") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "n_layer": 4}))
    with pytest.raises(ActstoreError, match="would be random"):
        extract_activations(config.parent, ["The cat sat."], store)


def test_remote_code_runs_only_on_request(tmp_path, store):
    folder, ran = save_tiny(tmp_path / "custom", "gpt2"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import GPT2Config, GPT2Model\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'own'\nclass Model(GPT2Model):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "architectures": ["Model"],
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ActstoreError, match="--trust-remote-code"):
        extract_activations(folder, ["The cat sat."], store)
    assert not ran.exists()
    assert np.isfinite(extract_activations(folder, ["The cat sat."], store, trust_remote_code=True).select()).all()


def test_names():
    assert len(SHORT_NAMES) >= 27
    assert SHORT_NAMES["llama-3.1-8b"] == "meta-llama/Llama-3.1-8B"
    assert [step_of(name) for name in ("step1000", "stage1-step150-tokens1B", "checkpoint-5", "main")] == [
        1000,
        150,
        5,
        None,
    ]


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    """An adapter of the Hub's model, and its folder."""
    config = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    model, folder = peft.get_peft_model(tiny_model("gpt2"), config).eval(), tmp_path_factory.mktemp("lora")
    config.base_model_name_or_path = "lab/tiny"
    model.save_pretrained(folder, save_embedding_layers=False)
    return model, folder


@pytest.fixture(scope="module")
def hub(tiny, lora):
    """A stand-in for the Hub with one model in three revisions, an adapter of it, and a model that is gated."""
    folders = {"main": tiny("gpt2"), "step1000": tiny("gpt2", 1), "step200": tiny("gpt2", 2)}
    commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in folders}

    def answer(_, path):
        parts = path.partition("?")[0].strip("/").split("/")
        if "Llama-3.1-8B" in parts:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if not {"tiny", "lora"} & set(parts):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if parts[-1] == "refs":
            branches = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit} for commit, name in commits.items()
            ]
            return 200, {}, json.dumps({"branches": branches, "tags": [], "converts": []}).encode()
        if parts[0] == "api":
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        revision = commits.get(parts[3], parts[3])
        if revision not in folders:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        file = (lora[1] if "lora" in parts else folders[revision]) / parts[-1]
        if not file.exists():
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""
        return 200, {**headers, "ETag": f'"{hashlib.sha1(file.read_bytes()).hexdigest()}"'}, file.read_bytes()

    with serving(answer) as url:
        yield url


_AGAINST_THE_HUB = """
import json, sys
from actstore import ActstoreError
from actstore.extract import estimate_extraction, extract_activations

def message(model, **settings):
    try:
        extract_activations(model, ["The cat sat."], sys.argv[1] + "2", **settings)
    except ActstoreError as error:
        return str(error)

one, both = (estimate_extraction("lab/tiny", ["The cat"], sys.argv[1], revisions=r) for r in ("step200", "step*"))
extract_activations("lab/tiny", ["The cat"], sys.argv[1], revisions="step*", delete_downloads=True, final_norm=True)
messages = [message("llama-3.1-8b"), message("lama-3.1-8b")]
messages += [message("lab/tiny", revisions="step7"), message("lab/tiny", revisions="x*")]
print(json.dumps([[[e.tokens, e.disk_bytes, e.download_bytes] for e in (one, both)], messages]))
"""


@pytest.mark.slow
def test_hub_revisions_and_hub_errors(hub, tiny, store, tmp_path):
    environment = {
        **os.environ,
        "HF_ENDPOINT": hub,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
    }
    done = subprocess.run(
        [sys.executable, "-c", _AGAINST_THE_HUB, store], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (one, both), messages = json.loads(done.stdout)
    assert both == [2 * number for number in one]
    assert one[2] == pytest.approx((tiny("gpt2") / "model.safetensors").stat().st_size, rel=0.05)
    selection = open_store(store).select(unit="subword")
    assert selection["revision"].values.tolist() == ["step200", "step1000"]
    assert (
        relative_error(selection[0], Plain(tiny("gpt2", 2)).hidden_states(selection["token_id"].values.tolist())) < 1e-4
    )
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    expected = ["gated. Accept its terms", "Did you mean 'llama-3.1-8b'", "no revision 'step7'", "step200, step1000"]
    assert [part in message for part, message in zip(expected, messages, strict=True)] == [True] * 4, messages


def test_a_hub_model_is_found_by_a_process_that_has_imported_nothing_else(hub, tmp_path):
    program = "from actstore.models.finding.checkpoints import find_checkpoints as find; "
    program += "print(find('lab/tiny', None)[0].location)"
    environment = {**os.environ, "HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "lab/tiny", done.stderr


_ON_A_CUT_OFF_NODE = """
import json, socket, sys
import huggingface_hub.constants as hub
from actstore.extract import extract_activations
from actstore.models.finding import hub as ours

def extract(name, model="lab/tiny", **settings):
    return extract_activations(model, ["The cat"], sys.argv[1], name=name, **settings).models

extract("online", revisions="main,step200")
extract("adapted", "lab/lora")
ours.PATIENCE_SECONDS = 0.5
with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))
    urls = {name: f"http://127.0.0.1:{s.getsockname()[1]}" for name, s in (("silent", silent), ("closed", closed))}
    for name, url in (urls | {"limited": sys.argv[2]}).items():
        hub.ENDPOINT, hub.HUGGINGFACE_CO_URL_TEMPLATE = url, url + "/{repo_id}/resolve/{revision}/{filename}"
        extract(name)
    print(json.dumps(extract("pattern", revisions="step*")))
    extract("adapted-offline", adapter="lab/lora")
"""


@pytest.mark.slow
def test_a_cached_model_loads_after_one_short_try_at_the_hub(hub, lora, store, tmp_path):
    asked = []
    environment = {**os.environ, "HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    with serving(lambda *request: (asked.append(request), (429, {"Retry-After": 60}, b""))[1]) as limited:
        command = [sys.executable, "-c", _ON_A_CUT_OFF_NODE, store, limited]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert {"silent", "closed", "limited", "pattern@step200"} <= set(json.loads(done.stdout))
    assert [method for method, _ in asked] == ["HEAD"] * 4
    assert done.stderr.count("The Hub is not serving lab/tiny") >= 4
    opened = open_store(store)
    np.testing.assert_array_equal(opened.select("silent"), opened.select("online@main"))
    adapted = opened.select("adapted", layers=2, unit="subword")
    expected = lora[0](torch.tensor([adapted["token_id"].values.tolist()]), output_hidden_states=True).hidden_states[2]
    assert relative_error(adapted[0], expected.detach()) < 1e-4
    np.testing.assert_array_equal(opened.select("adapted-offline"), opened.select("adapted"))


def test_the_hub_is_never_asked_to_convert_a_checkpoint(tiny, store, monkeypatch):
    seen, load = [], transformers.AutoModel.from_pretrained
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(
        transformers.AutoModel,
        "from_pretrained",
        lambda *a, **k: (seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION")), load(*a, **k))[1],
    )
    extract_activations(tiny("gpt2"), ["The cat sat."], store)
    assert (seen, "DISABLE_SAFETENSORS_CONVERSION" in os.environ) == (["1"], False)
    assert "DISABLE_SAFETENSORS_CONVERSION" in inspect.getsource(transformers.modeling_utils)
