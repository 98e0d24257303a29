"""Reads a model's shape from its transformers config, which spells each setting differently for each family."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actstore.messages import ActstoreError

_DEFAULT_MAX_LENGTH = 2048
_DEFAULT_ENCODER_LENGTH = 512
_DEFAULT_VOCABULARY = 256
_LENGTH_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_SOUND_SETTINGS = ("conv_stride", "num_mel_bins")
# By the name of a model's main input, or by one of the modalities that its class declares.
_OTHER_INPUTS = {
    "video": "video",
    "image": "images",
    "pixel_values": "images",
    "audio": "sound",
    "input_features": "sound",
    "input_values": "sound",
}
_LOCALITY_NAMES = re.compile(r"(.*_)?window(_size)?|attention_chunk_size|index_topk|expert_capacity")


@dataclass(frozen=True)
class Architecture:
    """What is known of a model's shape without its weights. For an encoder-decoder, it is the encoder's."""

    model_type: str
    n_layers: int
    width: int
    heads: int | None
    attn_width: int  # an estimate, until the model has run
    causal: bool
    first_position: int  # the position id of a text's first token
    max_length: int  # in tokens
    local_length: int | None  # up to here, no window or chunk hides one token from another
    length_switches: tuple[int, ...]  # a batch that is longer than one of these may get other position embeddings
    vocabulary: int  # the number of token ids
    takes_token_types: bool
    n_experts: int  # an estimate, and 0 unless the model is a mixture of experts

    @property
    def has_experts(self) -> bool:
        return self.n_experts > 0

    @classmethod
    def of(cls, config: Any, first_position: int = 0) -> "Architecture":
        """Read a transformers config. Refuse one that does not describe a stack of layers over text."""
        text_config = config if config.is_encoder_decoder else config.get_text_config()
        if config.is_encoder_decoder and not _positive_setting(text_config, "num_hidden_layers"):
            text_config = config.get_text_config(encoder=True)
        is_lone_decoder = getattr(text_config, "is_decoder", False) and not config.is_encoder_decoder
        depth_names = ["decoder_layers", "num_hidden_layers"] if is_lone_decoder else ["num_hidden_layers"]
        n_layers = _positive_setting(text_config, *depth_names)
        width = _positive_setting(text_config, "hidden_size")
        heads = _positive_setting(text_config, "num_attention_heads")
        if not n_layers or not width:
            raise ActstoreError(
                f"A {config.model_type} model is not a stack of layers over text, so it cannot be read."
            )
        head_width = _positive_setting(text_config, "v_head_dim", "head_dim", "d_kv")
        numbers = list(_positive_integers(text_config.to_dict()))
        local_lengths = [number for name, number in numbers if _LOCALITY_NAMES.fullmatch(name)]
        sliding_window = _positive_setting(text_config, "sliding_window")
        if sliding_window:
            local_lengths.append(sliding_window)
        switches = {number for name, number in numbers if name == "original_max_position_embeddings"}
        return cls(
            model_type=config.model_type,
            n_layers=n_layers,
            width=width,
            heads=heads,
            attn_width=heads * head_width if heads and head_width else width,
            causal=is_causal(config),
            first_position=first_position,
            max_length=_count_positions(config, text_config) - first_position,
            local_length=min(local_lengths, default=None),
            length_switches=tuple(sorted(switches)),
            vocabulary=_positive_setting(text_config, "vocab_size") or _DEFAULT_VOCABULARY,
            takes_token_types=(_positive_setting(text_config, "type_vocab_size") or 0) > 1,
            n_experts=max((number for name, number in numbers if "experts" in name and number > 1), default=0),
        )


def require_text_model(config: Any) -> None:
    """Refuse a model of images or sound, before its weights are fetched or its lack of a tokenizer confuses things."""
    reads = _other_input(config)
    if reads:
        raise ActstoreError(f"A {config.model_type} model reads {reads}, and actstore needs one that reads text.")


def _other_input(config: Any) -> str | None:
    """Return what a model reads, such as `images`, or None if it can read text alone."""
    from transformers.models.auto import modeling_auto

    if getattr(config, "is_decoder", False) and not config.is_encoder_decoder:  # as Whisper's decoder can be
        return None
    encoder = getattr(config, "encoder", None)
    if config.is_encoder_decoder and hasattr(encoder, "get_text_config"):  # only that would be run
        return _other_input(encoder)
    has_text_tower = config.get_text_config() is not config
    if not has_text_tower and hasattr(config, "num_channels") and not hasattr(config, "vocab_size"):
        return "images"
    if not has_text_tower and any(hasattr(config, name) for name in _SOUND_SETTINGS):
        return "sound"
    language_models = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )
    if any(config.model_type in names for names in language_models) or type(config) not in modeling_auto.MODEL_MAPPING:
        return None
    try:
        model_class = modeling_auto.MODEL_MAPPING[type(config)]
        declared = getattr(model_class, "input_modalities", "text")
    except (ImportError, ValueError):  # it needs a package, which loading the model will name
        return None
    modalities = [declared] if isinstance(declared, str) else list(declared)
    main_input = getattr(model_class, "main_input_name", "input_ids")
    reads = next((_OTHER_INPUTS[name] for name in (*modalities, main_input) if name in _OTHER_INPUTS), None)
    if reads and hasattr(model_class, "get_text_features") and "text" in modalities:
        return f"{reads} beside each text"  # as CLIP does, whose two towers run together
    if has_text_tower or ("text" in modalities and main_input not in _OTHER_INPUTS):
        return None
    return reads


def is_causal(config: Any) -> bool:
    """Tell whether each of the model's tokens attends only to itself and to earlier tokens."""
    from transformers.models.auto import modeling_auto

    text = config.get_text_config()
    looks_both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if config.is_encoder_decoder or looks_both_ways or getattr(text, "is_causal", None) is False:
        return False
    if getattr(text, "is_decoder", False):
        return True
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return False
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or text is not config:
        return True
    remote_classes = getattr(config, "auto_map", None)
    if remote_classes:
        return "AutoModelForCausalLM" in remote_classes
    return config.model_type.endswith("_text")  # the text tower of a multimodal model, saved alone


def first_position_in(model: Any) -> int:
    """Return a text's first position id: 0, except that RoBERTa and its kin start after the padding id."""
    tables = (module for path, module in model.named_modules() if path.endswith("embeddings.position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def _count_positions(config: Any, text_config: Any) -> int:
    """Return how many positions the model can take in one pass, or a default if its config does not say."""
    default = _DEFAULT_ENCODER_LENGTH if config.model_type.endswith("t5") else _DEFAULT_MAX_LENGTH
    positions = _positive_setting(text_config, *_LENGTH_NAMES) or default
    if getattr(text_config, "attention_type", None) == "block_sparse":
        # Up to this length BigBird uses full attention, and once it has, it never goes back to its sparse one.
        return min(positions, (5 + 2 * text_config.num_random_blocks) * text_config.block_size)
    return positions


def _positive_setting(config: Any, *names: str) -> int | None:
    """Return the first of these settings that is an integer above 0, or None.

    A setting that differs from layer to layer counts as absent.
    """
    for name in names:
        with suppress(AttributeError, RuntimeError):
            value = getattr(config, name)
            if isinstance(value, int) and value > 0:
                return value
    return None


def _positive_integers(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield the name and value of each integer above 0 in a config's dictionary.

    Nested lists and dictionaries are searched too, since settings may be given for each layer or kind of layer.
    """
    for name, value in settings.items():
        for member in value if isinstance(value, list | tuple) else [value]:
            if isinstance(member, Mapping):
                yield from _positive_integers(member)
            elif type(member) is int and member > 0:
                yield str(name), member
