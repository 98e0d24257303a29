"""Edits that act together, on heads and neurons of several layers, and that travel in files."""

from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import torch

from actstore import ActstoreError, open_store
from actstore.causal import Ablate, Add, Clamp, Remove, Together, intervene, load_edit
from actstore.causal.edit_sweeps import controls_of
from actstore.extract import extract_activations
from actstore.models.editing import bind
from actstore.models.weights import loading
from actstore.probes import fit_probes, load_probe, open_results
from tests.support.editing import Hooked
from tests.support.models import HEADS, WIDTH, save_tiny

VECTOR, OTHER = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32)
HEAD_OF_DIM = torch.arange(WIDTH) // (WIDTH // HEADS)


def under(hooked, *changes):
    """For `Hooked.measures`: all these (component, layers, change) at once."""

    def editing(_text):
        stack = ExitStack()
        for change in changes:
            stack.enter_context(hooked.changing(*change))
        return stack

    return editing


def without(*heads, mean=0.0):
    return lambda x: torch.where(torch.isin(HEAD_OF_DIM, torch.tensor(heads)), mean, x)


def clamped(x, low, high):
    unit = torch.tensor(OTHER / np.linalg.norm(OTHER))
    return x + ((x @ unit).clamp(low, high) - x @ unit)[..., None] * unit


def measured(table, name):
    return table.query("edit == @name and control == ''")[["logit_diff", "kl", "loss"]].to_numpy()[0]


def test_joint_edits_equal_plain_hooks_also_in_a_used_folder(headed, prompts, tmp_path):
    hooked = Hooked(headed("gpt2"))
    movers = Ablate(heads=["1.0", "1.3", "2.1"], name="movers")
    both = Together([movers, Add(VECTOR, 1, 2), Clamp(OTHER, 1, high=0.1)], name="both")
    ablations = [("attn", [2], without(0, 3)), ("attn", [3], without(1))]
    expected = {
        "movers": ablations,
        "both": [*ablations, ("resid", [1], lambda x: clamped(x + 2 * torch.tensor(VECTOR), None, 0.1))],
        "clamp": [("resid", [2], lambda x: clamped(x, -0.2, 0.3))],
    }
    intervene(headed("gpt2"), prompts, [Ablate(heads={2: [0], 3: [1]}, name="movers")], controls=0, out=tmp_path)
    edits = [movers, both, Clamp(OTHER, 2, -0.2, 0.3)]
    table = intervene(headed("gpt2"), prompts, edits, controls=2, out=tmp_path).table("interventions")
    for name, changes in expected.items():
        np.testing.assert_allclose(measured(table, name), hooked.measures(prompts, under(hooked, *changes)), atol=2e-4)
    assert table.query("edit == 'both'")["heads"].tolist() == ["1.0, 1.3, 2.1"] * 2
    assert not open_results(tmp_path).table("interventions")["superseded"].any()


def test_neurons_and_a_stores_mean(headed, prompts, sample, store):
    hooked = Hooked(headed("gpt2"))
    texts = sample.texts["text"][:20].tolist()
    opened = extract_activations(headed("gpt2"), texts, store, components="attn", bos=True)
    means = {layer: [] for layer in (1, 3)}
    for text in texts:
        with under(hooked, *(("attn", [n], lambda x, n=n: means[n].append(x[0, 1:]) or x) for n in means))(text):
            hooked.logprobs([0, *hooked.ids(text)])
    means = {layer: torch.cat(values).mean(0).detach() for layer, values in means.items()}
    selection = opened.select(component="attn", unit="subword", where="position > 0")
    edits = [Ablate(heads={1: 2, 3: [0, 1]}, mean=mean, name=n) for n, mean in (("store", opened), ("rows", selection))]
    edits.append(Ablate(neurons={2: [5, 77]}))
    table = intervene(headed("gpt2"), prompts, edits, controls=1).table("interventions")

    changes = [("attn", [1], without(2, mean=means[1])), ("attn", [3], without(0, 1, mean=means[3]))]
    for name in ("store", "rows"):
        np.testing.assert_allclose(measured(table, name), hooked.measures(prompts, under(hooked, *changes)), atol=2e-4)

    def silenced(_text):
        projection = hooked.model.transformer.h[1].mlp.c_proj
        return projection.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, torch.tensor([5, 77]), 0))

    np.testing.assert_allclose(measured(table, "ablate 2 neurons"), hooked.measures(prompts, silenced), atol=2e-4)
    assert (table["control"] == "random").sum() == 3


def test_a_control_ablates_as_many_other_heads_of_the_same_layers():
    edit = Together([Ablate(heads={1: [0, 1], 2: 5}), Ablate(1, heads=2), Ablate(3, "mlp_out")])
    (bound,) = bind([edit], {"attn": 32, "mlp_out": 32}, 8)
    drawn = set()
    for control in controls_of(bound, 20):
        first, second, third, whole = control.edit.parts
        assert [part.layers for part in control.edit.parts] == [[1], [2], [1], [3]]
        assert len({*first.heads, *third.heads} - {0, 1, 2}) == 3
        assert (len(second.heads), 5 in second.heads, whole.heads) == (1, False, None)
        drawn.add(control.edit.head_names)
    assert len(drawn) > 10
    for lacking in (Ablate(1, heads="0-4"), Ablate(1), Ablate(1, heads=0, mean=np.ones(4))):
        assert not controls_of(bind([lacking], {"attn": 32}, 8)[0], 3)


def test_edits_together_are_stored_as_the_list_of_them_is(headed, store):
    parts = [Ablate(heads=["0.1"]), Add(VECTOR, 2, where="last")]
    extract_activations(headed("gpt2"), ["The cat ran"], store, edits=[Together(parts)], name="edited")
    values = extract_activations(headed("gpt2"), ["The cat ran"], store, edits=parts, name="edited").select(
        unit="subword"
    )
    hooked = Hooked(headed("gpt2"))
    with under(hooked, ("attn", [1], without(1)))(""), torch.no_grad():
        expected = hooked.model(torch.tensor([hooked.ids("The cat ran")]), output_hidden_states=True).hidden_states[2][
            0
        ]
    expected[-1] += torch.tensor(VECTOR)
    np.testing.assert_allclose(values[0, 2], expected, atol=1e-4)


def test_heads_as_papers_name_them_can_be_selected_and_probed(tiny_store):
    opened = open_store(tiny_store)
    named = opened.select("gpt2", "attn", heads=["1.2", "1.0"])
    np.testing.assert_array_equal(named, opened.select("gpt2", "attn", 2, heads=[2, 0]))
    scores = fit_probes(opened, "upos", model="gpt2", component="attn", heads="2.3", control="none").scores
    assert scores[["layer", "head"]].to_numpy().tolist() == [[3, "3"]]
    with pytest.raises(ActstoreError, match="is in our layer 2"):
        opened.select("gpt2", "attn", 1, heads="1.2")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ablate(heads=["1.4"]), "no head 1.4, which is our layer 2, head 4"),
        (lambda: Ablate(heads=["3.0"]), "no head 3.0"),
        (lambda: Ablate(heads=[1.1]), "in quotes"),
        (lambda: Ablate(2, heads="1.1"), "leave out `layer`"),
        (lambda: Together([Add(VECTOR, 1), Add(np.ones(5), 2)]), "width 5"),
        (lambda: Together([]), "at least one"),
        (lambda: Clamp(VECTOR, 1), "needs `low`, `high` or both"),
        (lambda: Clamp(VECTOR, 1, 2, 1), "cannot be above"),
    ],
)
def test_a_wrong_edit_is_refused_before_the_model_loads(make, message, headed, prompts, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ActstoreError, match=message):
        intervene(headed("gpt2"), prompts, [make()])


def test_every_kind_of_edit_comes_back_from_its_file(tmp_path):
    edits = [Add(VECTOR, "1-2", -3, where="last", name="calm"), Remove([VECTOR, OTHER], 2), Clamp(OTHER, 1, high=2)]
    edits += [Ablate(heads={1: 0, 2: [1, 3]}, mean=VECTOR), Ablate(2, neurons=[4]), Together(edits, name="all")]
    for edit in edits:
        edit.save(tmp_path / "edit.safetensors")
        loaded = load_edit(tmp_path / "edit.safetensors")
        assert (loaded.name, loaded.for_the_record()) == (edit.name, edit.for_the_record())


@pytest.mark.parametrize("ending", ["safetensors", "gguf"])
def test_a_saved_edit_remembers_the_model_that_it_was_made_for(ending, tiny, tiny_store, prompts, tmp_path):
    fit_probes(tiny_store, "Number", model="gpt2", layers=2, control="none", out=tmp_path / "results")
    edit = Add(load_probe(tmp_path / "results"), strength=2)
    edit.save(tmp_path / f"plural.{ending}")
    loaded = load_edit(tmp_path / f"plural.{ending}")
    tables = [intervene(tiny("gpt2"), prompts, [each], controls=0).table("interventions") for each in (edit, loaded)]
    np.testing.assert_allclose(*(measured(table, "add") for table in tables), atol=1e-5)
    assert "ridge probe of Number, seed 0" in tables[1]["source"].tolist()
    with pytest.raises(ActstoreError, match="different model"):
        intervene(save_tiny(tmp_path / "other", "gpt2", seed=1), prompts, [loaded])


def write_gguf(path, **tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_control_vector_counts_its_blocks_from_zero(tmp_path):
    Together([Add(VECTOR, "2-3", 2), Add(OTHER, 3)]).save(tmp_path / "ours.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "ours.gguf").tensors}
    assert list(tensors) == ["direction.1", "direction.2"]
    np.testing.assert_allclose(tensors["direction.2"], 2 * VECTOR + OTHER, rtol=1e-6)
    theirs = load_edit(write_gguf(tmp_path / "happy.gguf", **{"direction.1": VECTOR, "direction.14": OTHER}))
    assert [(part.layers, part.arrays["vector"][0]) for part in theirs.parts] == [([2], VECTOR[0]), ([15], OTHER[0])]
    assert (theirs.name, theirs.scaled(-2).parts[1].strength) == ("happy", -2)


def test_files_that_hold_no_edit_and_edits_that_no_control_vector_holds(tmp_path, write):
    for edit in (Add(VECTOR, 1), Add(VECTOR, 2, component="mlp_out"), Add(VECTOR, 2, where="last"), Ablate(2)):
        with pytest.raises(ActstoreError, match=r"Save it as \.safetensors"):
            edit.save(tmp_path / "edit.gguf")
    refused = {
        write_gguf(tmp_path / "model.gguf", **{"token_embd.weight": np.ones((2, 4), np.float32)}): "not a control",
        write_gguf(tmp_path / "zero.gguf", **{"direction.0": VECTOR}): "not a control vector",
        write("text.gguf", "Not a GGUF file at all"): "as GGUF",
        write("empty.gguf", ""): "as GGUF",
        write("text.safetensors", "Nor this"): "as safetensors",
        save_tiny(tmp_path / "model", "gpt2") / "model.safetensors": "not an edit that actstore saved",
        tmp_path / "absent.gguf": "No file",
        tmp_path / "edit.pt": "file ending",
    }
    for path, message in refused.items():
        with pytest.raises(ActstoreError, match=message):
            load_edit(path)
