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
    has_experts: bool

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
            has_experts=any("experts" in name and number > 1 for name, number in numbers),
        )


def require_text_model(config: Any) -> None:
    """Refuse a model of images or sound alone, before its lack of a tokenizer can confuse the matter."""
    text = config.get_text_config()
    if text is config and hasattr(config, "num_channels") and not hasattr(config, "vocab_size"):
        raise ActstoreError(f"A {config.model_type} model reads images, and actstore needs one that reads text.")
    is_lone_decoder = getattr(config, "is_decoder", False) and not config.is_encoder_decoder  # as Whisper's can be
    if text is config and not is_lone_decoder and any(hasattr(config, name) for name in _SOUND_SETTINGS):
        raise ActstoreError(f"A {config.model_type} model reads sound, and actstore needs one that reads text.")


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
