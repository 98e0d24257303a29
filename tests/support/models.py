"""Tiny models with random weights, and what plain transformers computes with them."""

import re
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from actstore.corpus import SAMPLE, load_corpus

LAYERS, WIDTH, HEADS, VOCABULARY = 3, 32, 4, 700
_COMMON = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS, "initializer_range": 0.2}
_ENCODER = {**_COMMON, "intermediate_size": 48, "max_position_embeddings": 130}
_DECODER = {**_ENCODER, "num_key_value_heads": 2}
_T5 = {"num_layers": LAYERS, "d_model": WIDTH, "num_heads": HEADS, "d_kv": 6, "d_ff": 48}
_DEBERTA = {**_ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
CONFIGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
    "deberta-v2": {**_DEBERTA, "conv_kernel_size": 3},
    "deberta-v3": {**_DEBERTA, "model_type": "deberta-v2", "position_biased_input": False, "share_att_key": True},
    "distilbert": {"n_layers": LAYERS, "dim": WIDTH, "n_heads": HEADS, "hidden_dim": 48, "initializer_range": 0.2},
    "gpt2": {**_COMMON, "n_positions": 128},
    "gpt_neox": _ENCODER,
    "llama": {**_DECODER, "head_dim": 12},
    "mistral": {**_DECODER, "sliding_window": 12},
    "qwen2": _DECODER,
    "qwen3": {**_DECODER, "head_dim": 12},
    "olmo2": _DECODER,
    "gemma2": {
        **_DECODER,
        "head_dim": 12,
        "sliding_window": 12,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 4,
    },
    "t5": _T5,
    "mt5": _T5,
    "bloom": _COMMON,
    "albert": {**_ENCODER, "embedding_size": 16},
    "opt": {**_COMMON, "ffn_dim": 48, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
}
_WITH_WORDPIECE = {"bert", "roberta", "xlm-roberta", "deberta-v2", "deberta-v3", "distilbert", "albert", "t5", "mt5"}

# By the end of a module's name: the output projection, what attention adds, and what the MLP adds.
_BERT = ("attention.output.dense", "attention.output.dense", r"[0-9]\.output.dense")
_T5_MODULES = ("SelfAttention.o", "SelfAttention.o", "DenseReluDense")
_NORMED = ("o_proj", "post_attention_layernorm", "post_feedforward_layernorm")
_MODULES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "deberta-v2"), _BERT),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), ("o_proj", "self_attn", "down_proj")),
    "distilbert": ("out_lin", "out_lin", "lin2"),
    "gpt2": ("attn.c_proj", r"\.attn", "mlp.c_proj"),
    "gpt_neox": ("attention.dense", r"\.attention", "dense_4h_to_h"),
    "olmo2": _NORMED,
    "gemma2": _NORMED,
    "t5": _T5_MODULES,
    "mt5": _T5_MODULES,
    "bloom": ("self_attention.dense", "self_attention.dense", "dense_4h_to_h"),
    "albert": ("attention.dense", "attention.dense", "ffn_output"),
    "opt": ("out_proj", "out_proj", "fc2"),
}


def byte_level_tokenizer(*, adds_bos=False, **options):
    tokenizer = Tokenizer.from_str(_trained("bpe"))
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **options
    )


def wordpiece_tokenizer():
    tokenizer = Tokenizer.from_str(_trained("wordpiece"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    specials = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


def tiny_config(family, **changes):
    settings = {"model_type": family, **CONFIGS[family], **changes}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1}
    return transformers.AutoConfig.for_model(settings.pop("model_type"), vocab_size=VOCABULARY, **ids, **settings)


def tiny_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    with_head = transformers.AutoModel if family in _WITH_WORDPIECE else transformers.AutoModelForCausalLM
    return with_head.from_config(tiny_config(family, **changes)).eval()


def save_tiny(folder, family, seed=0, **changes):
    tiny_model(family, seed, **changes).save_pretrained(folder)
    tokenizer = wordpiece_tokenizer() if family in _WITH_WORDPIECE else byte_level_tokenizer(adds_bos=family == "llama")
    tokenizer.save_pretrained(folder)
    return folder


class Plain:
    """A model run by transformers alone, one text at a time, with eager attention."""

    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
        self.model = model.encoder if model.config.is_encoder_decoder else model

    def hidden_states(self, ids):
        with torch.no_grad():
            return torch.cat(self.model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states).numpy()

    def components(self, text):
        """Each component's (layer, token, dim) values."""
        seen, hooks = {"attn": [], "attn_out": [], "mlp_out": []}, []
        for component, ending in zip(seen, _MODULES[self.model.config.model_type], strict=True):

            def keep(_, inputs, output, component=component):
                value = inputs[0] if component == "attn" else output[0] if isinstance(output, tuple) else output
                seen[component].append(value.clone().reshape(1, -1, value.shape[-1]))

            hooks += [
                m.register_forward_hook(keep) for n, m in self.model.named_modules() if re.search(ending + "$", n)
            ]
        resid = self.hidden_states(self.tokenizer(text)["input_ids"])
        for hook in hooks:
            hook.remove()
        return {"resid": resid, **{name: torch.cat(values).numpy() for name, values in seen.items()}}

    def pooled(self, text, start, end, pool):
        """(layer, dim) from the tokens that overlap a range of characters."""
        encoded = self.tokenizer(text, return_offsets_mapping=True)
        inside = [n for n, (a, b) in enumerate(encoded["offset_mapping"]) if a < b and a < end and b > start]
        states = self.hidden_states(encoded["input_ids"])[:, inside]
        return {"last": states[:, -1], "first": states[:, 0], "mean": states.mean(1), "max": states.max(1)}[pool]


def relative_error(values, expected):
    """Of the worst vector."""
    values, expected = np.asarray(values), np.asarray(expected)
    assert values.shape == expected.shape
    return (np.linalg.norm(values - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@cache
def _trained(kind):
    texts = load_corpus(SAMPLE).texts["text"].tolist()
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        specials = ["<s>", "</s>", "<|endoftext|>"]
        trainer = trainers.BpeTrainer(
            vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(texts, trainer)
        return tokenizer.to_str()
    letters = sorted(set("".join(texts).lower()) - {" "})
    words = sorted({word for text in texts for word in text.lower().split() if word.isalpha() and 1 < len(word) < 5})
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters), *words]
    tokenizer = Tokenizer(
        models.WordPiece({piece: index for index, piece in enumerate(pieces[:VOCABULARY])}, unk_token="[UNK]")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    return tokenizer.to_str()
