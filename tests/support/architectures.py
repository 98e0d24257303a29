"""A tiny model of any text architecture in transformers, and whether actstore gives what plain transformers does.

`python -m tests.support.architectures [MODEL_TYPE...]` prints a line for each.
"""

import json
import logging
import re
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from actstore import ActstoreError
from actstore.extract import extract_activations
from actstore.points import BASIC_COMPONENTS, COMPONENTS
from tests.support.models import VOCABULARY, byte_level_tokenizer, relative_error

CAUSAL, MASKED = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
MODEL_TYPES = sorted({*CAUSAL, *MASKED})
LAYERS, MOST_WEIGHTS = 4, 30_000_000
TEXTS = [
    "The cat sat on the mat and looked at the door for a long time, but nobody came.",
    "It ran.",
    "We saw the old dog",
    "Hi",
    "A man",
]
_SIZES = [
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"),
    (32, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads mamba_n_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads index_n_heads"),
    (2, "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads"),
    (1, "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups"),
    (48, "intermediate_size ffn_dim d_ff n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"),
    (48, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"),
    (48, "dense_intermediate_size moe_shared_expert_intermediate_size"),
    (8, "head_dim d_kv kv_channels rotary_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim"),
    (8, "linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size"),
    (8, "hidden_size_per_layer_input"),
    (16, "kv_lora_rank q_lora_rank v_head_dim mamba_d_head global_head_dim index_head_dim"),
    (12, "sliding_window attention_chunk_size window_size"),
    (24, "local_attention"),
    (256, "max_position_embeddings n_positions"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
]
_TINY = {name: size for size, names in _SIZES for name in names.split()}
_OF_OTHER_TOWERS = {**_TINY, "num_hidden_layers": 1, "depth": 1, "image_size": 28, "patch_size": 14}
_OFTEN_UNSET = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "vocab_size", "n_routed_experts")
# By the end of a module's name, from the families' sources: the MLP's output projection, and the router.
_DOWN_PROJECTION = re.compile(
    r"(down_proj|mlp\.c_proj|fc2|fc_out|dense_4h_to_h|(?<!attention\.)output\.dense|lin2|ffn_output|mlp\.Wo|\.w2"
    r"|DenseReluDense\.wo|ffn\.2|output_linear|ffn_down|linear_fc2|mlp\.fc_2)$"
)
_ROUTER = re.compile(r"(router|gate)$")
_FURTHER = json.loads(Path(__file__).with_name("architectures.json").read_text())  # where the sizes above do not do


def tiny_settings(config_class, sizes=_TINY):
    """The sizes that this class has a setting for, with a layer of each of its first two kinds."""
    usual = config_class().to_dict()
    settings = {name: size for name, size in sizes.items() if type(usual.get(name)) is int}
    settings |= {name: sizes[name] for name in _OFTEN_UNSET if name in usual and usual[name] is None}
    settings |= {name: min(usual[name], 2) for name in usual if name.endswith("_token_id") and type(usual[name]) is int}
    settings |= {name: 0.2 for name in ("initializer_range", "init_std") if type(usual.get(name)) is float}
    if "kv_lora_rank" in settings and "num_key_value_heads" in usual:
        settings["num_key_value_heads"] = 4
    for name in ("layer_types", "mlp_layer_types"):
        if len(kinds := list(dict.fromkeys(usual.get(name) or ()))) > 1:
            settings[name] = kinds[:2] * 2
    for name in config_class.sub_configs:
        if part := getattr(config_class(), name, None):
            of_part = tiny_settings(type(part), _TINY if name == "text_config" else _OF_OTHER_TOWERS)
            settings[name] = {"model_type": part.model_type, **of_part}
    return settings | _FURTHER.get(config_class.model_type, {})


def build(model_type):
    loader = transformers.AutoModelForMaskedLM if model_type in MASKED else transformers.AutoModelForCausalLM
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_settings(config_class))
    with torch.device("meta"):
        assert loader.from_config(config_class(**tiny_settings(config_class))).num_parameters() < MOST_WEIGHTS, "large"
    torch.manual_seed(0)
    model = loader.from_config(config).float().eval()
    for name, weight in model.named_parameters():
        if "router" in name and weight.ndim == 2 and not weight.any():  # zeros would equal any hook's
            torch.nn.init.normal_(weight, std=0.2)
    return model


def hidden_states(model, ids):
    """(layer, token, dim). The last is after any final norm."""
    runs = model.get_encoder() if model.config.is_encoder_decoder else model
    options = {} if model.config.model_type in MASKED else {"use_cache": False}
    with torch.no_grad():
        states = runs(input_ids=torch.tensor([ids]), output_hidden_states=True, **options).hidden_states
    return [state[0].numpy() for state in states]


def by_hooks(model, ending, side):
    """(layer, token, dim) over all texts, each run alone."""
    tokenizer, seen, by_text = byte_level_tokenizer(), [], []

    def keep(_module, inputs, output):
        value = inputs[0] if side == "input" else output[0] if isinstance(output, tuple) else output
        seen.append(value.reshape(-1, value.shape[-1]).clone())

    modules = [m for name, m in model.named_modules() if re.search(ending + "$", name) and "vision" not in name]
    hooks = [module.register_forward_hook(keep) for module in modules]
    for text in TEXTS:
        with torch.no_grad():
            model(input_ids=torch.tensor([tokenizer(text)["input_ids"]]))
        by_text.append(np.stack(seen))
        seen.clear()
    for hook in hooks:
        hook.remove()
    return np.concatenate(by_text, axis=1)


def outcome(model_type, folder, components=BASIC_COMPONENTS):
    """`unbuilt`, `refused`, or the components that it gives, with a cause. Fails where a value is wrong."""
    tokenizer = byte_level_tokenizer()
    try:
        model = build(model_type)
        model.save_pretrained(folder / "model")
        expected = [hidden_states(model, tokenizer(text)["input_ids"]) for text in TEXTS]
    except Exception as error:  # transformers itself cannot run it at this size, or on text alone
        return "unbuilt", f"{type(error).__name__}: {error}"

    def extract(components):
        settings = {"tokenizer": tokenizer, "components": components, "final_norm": True}
        return extract_activations(folder / "model", TEXTS, folder / "store.zarr", **settings)

    given, causes = [], []
    basic = [name for name in components if name in BASIC_COMPONENTS]
    with suppress(ActstoreError):
        store = extract(basic)
        given += basic
    for name in components:
        if name not in given:
            try:
                store = extract([name])
                given.append(name)
            except ActstoreError as error:
                causes.append(str(error))
    cause = " ".join(causes)
    if not given:
        return "refused", cause
    values = {name: store.select(component=name, unit="subword")[0] for name in given}
    plain = [np.concatenate(by_text) for by_text in zip(*expected, strict=True)]
    _check_resid(values["resid"].values, plain)
    if "mlp_hidden" in given:
        _check_by_hooks(model, values["mlp_hidden"], _DOWN_PROJECTION, lambda inputs, _: [inputs[0]])
    if "router" in given:
        _check_by_hooks(model, values["router"], _ROUTER, lambda _, output: _as_tuple(output))
    return ",".join(given), cause


def _as_tuple(output):
    return output if isinstance(output, tuple) else (output,)


def _check_by_hooks(model, stored, ending, pick):
    """Each stored layer must be what a plain hook picks from a module so named in that layer, run a text at a time."""
    tokenizer, seen, hooks = byte_level_tokenizer(), {}, []
    runs = model.get_encoder() if model.config.is_encoder_decoder else model

    def keep(name, _module, inputs, output):
        for place, value in enumerate(pick(inputs, output)):
            if torch.is_tensor(value) and value.shape[-1:] == (stored.sizes["dim"],):
                seen.setdefault((name, place), []).append(value.reshape(-1, value.shape[-1]).float().clone())

    for name, module in runs.named_modules():
        if ending.search(name):
            hooks.append(module.register_forward_hook(partial(keep, name)))
    for text in TEXTS:
        hidden_states(model, tokenizer(text)["input_ids"])
    for hook in hooks:
        hook.remove()
    for layer in stored["layer"].values.tolist():
        # One module may serve every layer, as in ALBERT.
        candidates = [
            torch.cat(calls if len(calls) == len(TEXTS) else calls[layer - 1 :: LAYERS]).numpy()
            for (name, _), calls in seen.items()
            if (f".{layer - 1}." in name and len(calls) == len(TEXTS)) or len(calls) == LAYERS * len(TEXTS)
        ]
        values = stored.sel(layer=layer).values
        errors = [relative_error(values, hooked) for hooked in candidates if hooked.shape == values.shape]
        assert min(errors, default=1) < 1e-3, f"{ending.pattern[:12]} at layer {layer}: {errors}"


def _check_resid(resid, plain):
    if relative_error(resid[0], plain[0]) > 1e-3:  # state-space models report each block's output, then its norm
        resid, plain = resid[1:], [*plain[: len(resid) - 2], plain[-1]]
    assert relative_error(resid, np.stack(plain)) < 1e-3


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("actstore").setLevel(logging.CRITICAL)
    for name in sys.argv[1:] or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                verdict, cause = outcome(name, Path(scratch), COMPONENTS)
            except Exception as error:
                verdict, cause = "FAILED", f"{error!r} {traceback.format_exc()[-400:]}"
            print(name, verdict, " ".join(cause.split())[:700], flush=True)
