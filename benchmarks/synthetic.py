"""Stand-ins for an 8B model: random weights in its shape, and a store of its size with a planted signal."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import add_activations

LLAMA_8B = {  # Llama-3.1-8B's shape
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
TINY_LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 1000,
}
LAYERS, ROWS, WIDTH, FEW, MANY = 33, 54816, 4096, 8, 7848
_NOISE_ROWS, _WORDS_PER_TEXT = 16384, 8


def byte_tokenizer() -> Any:
    """A token per byte, so that nothing is downloaded."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save_tiny_gpt2(folder: Path) -> None:
    """Save random weights with GPT-2's number of layers, and a tokenizer of whole words that can read chats."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    vocabulary = ByteLevelBPETokenizer()
    names = " Mary John Alice Tom Sarah David Laura Paul"  # each must be one token for the causal benchmark
    texts = [*load_corpus(SAMPLE).texts["text"], *[names] * 50]
    vocabulary.train_from_iterator(texts, 1000, special_tokens=["<|endoftext|>"], show_progress=False)
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary._tokenizer, **ends)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_head": 2, "n_layer": 12, "vocab_size": 1000, "initializer_range": 0.2}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def save_llama(folder: Path, shape: dict[str, int]) -> None:
    """As bfloat16 safetensors, a tensor to a file, so that the model is never in memory."""
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(**shape, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(weights)}
    for name, weight in weights.items():
        values = torch.ones(weight.shape) if weight.ndim == 1 else torch.empty(weight.shape).uniform_(-0.035, 0.035)
        save_file({name: values.bfloat16()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def sentences(tokens: int) -> list[str]:
    """About so many of `byte_tokenizer`'s tokens, in texts as long as sentences are for a real tokenizer."""
    sample = load_corpus(SAMPLE).texts["text"].tolist()
    lengths = np.random.default_rng(0).integers(8, 40, tokens // 23)
    return [f"{number} {sample[number % len(sample)]}"[:length].strip() for number, length in enumerate(lengths)]


class _Planted:
    """Made a block at a time: noise, plus a direction for each class that grows from nothing at layer 0."""

    dtype = np.dtype(np.float16)

    def __init__(self, few: np.ndarray, many: np.ndarray, strengths: np.ndarray, width: int, device: str) -> None:
        random = np.random.default_rng(0)
        self.shape, self._strengths = (len(strengths), len(few), width), strengths
        self._on_device = partial(torch.as_tensor, device=device)
        self._few, self._many = self._on_device(few), self._on_device(many)
        self._noise = self._on_device(random.standard_normal((_NOISE_ROWS, width), np.float32))
        self._directions = self._on_device(random.standard_normal((FEW + MANY, width), np.float32)) / 2

    def __getitem__(self, key: tuple[int, slice]) -> torch.Tensor:
        layer, rows = key
        pairs = self._on_device(np.random.default_rng(layer).integers(_NOISE_ROWS, size=(2, self.shape[1]))[:, rows])
        values = self._directions[self._few[rows]] + self._directions[FEW + self._many[rows]]
        values *= float(self._strengths[layer])
        values += self._noise[pairs[0]]
        values += self._noise[pairs[1]].flip(1)
        return values.half()


def planted_store(path: Path, layers: int = LAYERS, rows: int = ROWS, width: int = WIDTH, device: str = "cpu") -> Path:
    """Words with the columns `few` and `many`, which every layer but the first of several encodes."""
    if path.with_suffix(".done").exists():
        return path
    random = np.random.default_rng(1)
    few, many = random.integers(FEW, size=rows), random.permutation(rows) % min(MANY, rows // 6)
    words = np.char.add("w", (many * FEW + few).astype(str)).reshape(-1, _WORDS_PER_TEXT)
    table = pd.DataFrame(
        {
            "text": np.repeat([" ".join(text) for text in words], _WORDS_PER_TEXT),
            "target_index": np.arange(rows) % _WORDS_PER_TEXT,
            "few": np.char.add("c", few.astype(str)),
            "many": np.char.add("c", many.astype(str)),
        }
    )
    strengths = np.linspace(1, 0, layers, dtype=np.float32)[::-1]
    add_activations(_Planted(few, many, strengths, width, device), path, name="planted", data=table)
    path.with_suffix(".done").touch()
    return path
