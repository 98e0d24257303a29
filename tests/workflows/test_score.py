import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from transformers import AutoModelForCausalLM

from actstore import ActstoreError
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.probes import fit_probes
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.methods import forest
from actstore.store.io.files import Files
from actstore.workflows import rank_analogies, score
from tests.support.models import Plain, byte_level_tokenizer, save_tiny


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("score")
    store = extract_activations(
        tiny("gpt2"), SAMPLE, folder / "s.zarr", bos=True, final_norm=True, spacing="words", dtype="float16"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forest, "TREES", (5,))
        return fit_probes(
            store,
            "Number",
            list(PROBES),
            out=folder / "results",
            pool="mean",
            layers="2-3",
            hidden=8,
            max_steps=20,
            control="none",
        )


def stored(results, **equal):
    return results.table("predictions", **equal).merge(results.examples, on=["run", "task", "example"])


@pytest.mark.slow
def test_a_probe_reloaded_in_a_new_process_gives_the_stored_predictions(results, tmp_path):
    command = [
        sys.executable,
        "-m",
        "actstore",
        "score",
        results.path,
        "--data",
        SAMPLE,
        "--probe",
        "ridge",
        "--out",
        tmp_path / "a.csv",
    ]
    assert subprocess.run(command).returncode == 0
    expected = stored(results, probe="ridge", layer=results.table("summary", probe="ridge")["best_layer"][0])
    both = expected.merge(pd.read_csv(tmp_path / "a.csv"), on=["text", "start"])
    assert both["predicted_y"].tolist() == expected["predicted"].tolist()
    np.testing.assert_allclose(both["score_y"], both["score_x"], atol=1e-3)


@pytest.mark.parametrize("probe", PROBES)
def test_every_probe_replays(probe, results):
    expected = stored(results, probe=probe, layer=3)
    both = expected.merge(score(results.path, SAMPLE, probe=probe, layer=3), on=["text", "start"])
    assert both["predicted_y"].tolist() == expected["predicted"].tolist()
    np.testing.assert_allclose(both["score_y"], both["score_x"], atol=1e-3)


def test_new_text_as_a_page_and_as_a_table(results, tmp_path):
    texts = ["The <b>cats</b> didn't sit.", "=1+1"]
    forms = score(results.path, texts, tmp_path / "a.html", probe="ridge")["form"].tolist()
    assert " ".join(forms) == "The < b > cats < / b > did n't sit . = 1 + 1"
    score(results.path, texts, tmp_path / "texts.html", probe="ridge", unit="text")
    assert "&lt;" in (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;cats" in (tmp_path / "texts.html").read_text()
    assert "<b>" not in (tmp_path / "a.html").read_text() + (tmp_path / "texts.html").read_text()
    assert len(score(results.path, texts, tmp_path / "a.csv", probe="ridge", unit="text")) == 2
    assert ",'=1+1," in (tmp_path / "a.csv").read_text()


def test_a_different_model_and_an_unclear_choice_are_refused(results, tiny):
    with pytest.raises(ActstoreError, match="is the data"):
        score(results.path, results.path / "scores.csv", results.path / "scores.csv")
    with pytest.raises(ActstoreError, match="is a different model"):
        score(results.path, ["A cat"], probe="ridge", model=str(tiny("gpt2", 1)))
    with pytest.raises(ActstoreError, match=r"--probe: .*ridge"):
        score(results.path, ["A cat"])
    with pytest.raises(ActstoreError, match="Valid choices: 2, 3"):
        score(results.path, ["A cat"], probe="ridge", layer=1)


def test_a_chat_probe_replays_its_filter_and_template(sample, store, tmp_path):
    folder, template = (
        save_tiny(tmp_path / "chat", "gpt2"),
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
    )
    byte_level_tokenizer(chat_template=template).save_pretrained(folder)
    texts = sample.texts["text"]
    chats = [[{"role": "user", "content": texts[n]}, {"role": "assistant", "content": texts[n + 1]}] for n in range(60)]
    opened = extract_activations(
        folder,
        pd.DataFrame({"messages": chats, "lies": [0, 1] * 30}),
        store,
        unit="text",
        pool="mean",
        where="role == 'assistant'",
    )
    results = fit_probes(opened, "lies", layers=2, fpr=0.4)
    both = stored(results).merge(score(results.path, chats), on="text")
    np.testing.assert_allclose(both["score_y"], both["score_x"], atol=1e-4)
    assert both["flagged"].tolist() == (both["score_x"] > results.scores["threshold"][0]).tolist()
    assert (len(both), set(both["flagged"])) == (results.scores["n_test"][0], {True, False})
    assert " ".join(score(results.path, chats[:1], unit="word").dropna(subset="predicted")["form"]) == texts[1]
    with pytest.raises(ActstoreError, match="fitted on chats"):
        score(results.path, ["A cat"])
    byte_level_tokenizer(chat_template="Hello. " + template).save_pretrained(folder)
    with pytest.raises(ActstoreError, match="chat template is no longer"):
        score(results.path, chats[:1])


def test_analogies(tiny, write):
    table = rank_analogies(tiny("gpt2"), write("a.txt", ": section\nthe and of to\nthe and of zebra\n")).table(
        "analogies"
    )
    plain = Plain(tiny("gpt2"))
    embeddings = plain.model.wte.weight.detach().numpy()[: len(plain.tokenizer)]

    def rank(*words):
        a, b, c, d = (embeddings[plain.tokenizer(word)["input_ids"]].mean(0) for word in words)
        similarity = cosine_similarity([b - a + c], [*embeddings, d])[0]
        return 1 + np.sum(similarity[:-1] > similarity[-1] + 1e-6)

    assert table["rank_whole_words"].fillna(-1).tolist() == [rank(" the", " and", " of", " to"), -1]
    assert table["rank_subwords"].tolist() == [rank("the", "and", "of", last) for last in ("to", "zebra")]


def test_scoring_runs_each_token_once_and_writes_nothing(results, tiny, sample, monkeypatch):
    model, texts, lengths = AutoModelForCausalLM.from_pretrained(tiny("gpt2")), sample.texts["text"][:40].tolist(), []
    monkeypatch.setattr(Files, "__init__", lambda *_: pytest.fail("a store was opened"))
    model.transformer.wte.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].numel()))
    score(results.path, [max(texts, key=len)], probe="ridge", model=model)
    for_one_text = sum(lengths)
    scored = score(results.path, texts, probe="ridge", model=model)
    tokens = sum(1 + len(byte_level_tokenizer()(" " + text)["input_ids"]) for text in texts)
    assert scored["predicted"].notna().all()
    assert sum(lengths) - 2 * for_one_text < 1.1 * tokens
