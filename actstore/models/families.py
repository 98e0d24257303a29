"""Where each model family keeps its activations. Supporting another family is a row here."""

from dataclasses import dataclass, replace
from typing import Any

from actstore.messages import ActstoreError

_DEFAULT_MAX_LENGTH = 2048
_DEFAULT_VOCABULARY = 256


@dataclass(frozen=True)
class Family:
    """Module paths: `blocks` from the base model, the others from a block."""

    blocks: str
    projection: str  # its input is `attn`
    attn_out: str
    mlp_out: str
    post_norms: tuple[str, str] | None = None  # set where out = norm2(h + mlp) with h = norm1(x + attn)
    causal: bool = True
    packs: bool = True  # takes a 4-d mask, so that several texts can share a row
    positions: str = "from zero"  # or "after padding id", or "relative" where the model takes no position ids


_BERT = Family(
    "encoder.layer",
    "attention.output.dense",
    "attention.output.dense",
    "output.dense",
    post_norms=("attention.output.LayerNorm", "output.LayerNorm"),
    causal=False,
)
_ROBERTA = replace(_BERT, positions="after padding id")
_LLAMA = Family("layers", "self_attn.o_proj", "self_attn.o_proj", "mlp")
_NORMED_OUTPUTS = Family("layers", "self_attn.o_proj", "post_attention_layernorm", "post_feedforward_layernorm")
_T5 = Family(
    "block",
    "layer.0.SelfAttention.o",
    "layer.0.SelfAttention.o",
    "layer.1.DenseReluDense",
    causal=False,
    positions="relative",
)

FAMILIES = {  # by the config's `model_type`
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "deberta-v2": replace(_BERT, packs=False),
    "distilbert": Family(
        "transformer.layer",
        "attention.out_lin",
        "attention.out_lin",
        "ffn",
        post_norms=("sa_layer_norm", "output_layer_norm"),
        causal=False,
    ),
    "gpt2": Family("h", "attn.c_proj", "attn.c_proj", "mlp"),
    "gpt_neox": Family("layers", "attention.dense", "attention.dense", "mlp"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "olmo2": _NORMED_OUTPUTS,
    "gemma2": _NORMED_OUTPUTS,
    "t5": _T5,
    "mt5": _T5,
}


@dataclass(frozen=True)
class Architecture:
    """What a config says about a model's shape."""

    model_type: str
    family: Family | None
    n_layers: int
    width: int
    heads: int | None
    attn_width: int
    causal: bool
    first_position: int
    max_length: int
    sliding_window: int | None
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        family = FAMILIES.get(config.model_type)
        text = config if config.is_encoder_decoder else config.get_text_config()
        n_layers, width = getattr(text, "num_hidden_layers", None), getattr(text, "hidden_size", None)
        if not n_layers or not width:
            raise ActstoreError(
                f"A {config.model_type} model is not a stack of layers over text, so it cannot be read."
            )
        heads = getattr(text, "num_attention_heads", None)
        head_width = getattr(text, "head_dim", None) or getattr(text, "d_kv", None)
        bidirectional = config.is_encoder_decoder or config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        first_position = config.pad_token_id + 1 if family and family.positions == "after padding id" else 0
        positions = getattr(text, "max_position_embeddings", None) or getattr(text, "n_positions", None) or 0
        if positions <= 0:
            positions = 512 if config.is_encoder_decoder else _DEFAULT_MAX_LENGTH
        return cls(
            model_type=config.model_type,
            family=family,
            n_layers=n_layers,
            width=width,
            heads=heads,
            attn_width=heads * head_width if heads and head_width else width,
            causal=(family.causal if family else not bidirectional) or bool(getattr(text, "is_decoder", False)),
            first_position=first_position,
            max_length=positions - first_position,
            sliding_window=getattr(text, "sliding_window", None),
            vocabulary=getattr(text, "vocab_size", None) or _DEFAULT_VOCABULARY,
        )
