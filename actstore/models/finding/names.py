"""Short model names, and the labels that models get in a store."""

import re
from pathlib import Path

from actstore.messages import ActstoreError

SHORT_NAMES = {
    "bert-base": "google-bert/bert-base-uncased",
    "bert-large": "google-bert/bert-large-uncased",
    "mbert": "google-bert/bert-base-multilingual-cased",
    "bertje": "GroNLP/bert-base-dutch-cased",
    "deberta-v3-large": "microsoft/deberta-v3-large",
    "gpt2": "openai-community/gpt2",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "goldfish-english": "goldfish-models/eng_latn_1000mb",
    "goldfish-chinese": "goldfish-models/zho_hans_1000mb",
    "goldfish-german": "goldfish-models/deu_latn_1000mb",
    "goldfish-french": "goldfish-models/fra_latn_1000mb",
    "goldfish-russian": "goldfish-models/rus_cyrl_1000mb",
    "goldfish-turkish": "goldfish-models/tur_latn_1000mb",
    "pythia-70m": "EleutherAI/pythia-70m",
    "pythia-6.9b": "EleutherAI/pythia-6.9b",
    "pythia-6.9b-tulu": "allenai/open-instruct-pythia-6.9b-tulu",
    "olmo-2-7b": "allenai/OLMo-2-1124-7B",
    "olmo-2-7b-instruct": "allenai/OLMo-2-1124-7B-Instruct",
    "gemma-2-2b": "google/gemma-2-2b",
    "gemma-2-2b-instruct": "google/gemma-2-2b-it",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B",
    "qwen2.5-1.5b-instruct": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B",
    "qwen2.5-7b-instruct": "Qwen/Qwen2.5-7B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama-3.1-8b-instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "mt5-base": "google/mt5-base",
}
_UNTRAINED = "@random"
_OTHER_SPELLINGS = {"gpt2-small": "gpt2", "gpt-2-small": "gpt2", "gpt-2-large": "gpt2-large", "gpt-2-xl": "gpt2-xl"}


def hub_id(name: str) -> str:
    return SHORT_NAMES.get(_OTHER_SPELLINGS.get(name.lower(), name.lower()), name)


def default_label(name: str) -> str:
    """The last part of a name, in lower case."""
    return _label_part(name.rstrip("/").rpartition("/")[2].lower())


def stored_label(
    model: str, name: str | None, revision: str | None, random_init: bool, adapter: str | None = None
) -> str:
    parts = [model, adapter] if adapter else [model]
    typed = "+".join(default_label(part) or default_label(str(Path(part).resolve())) for part in parts)
    label = name or (typed + _UNTRAINED if random_init else typed)
    return f"{label}@{_label_part(revision)}" if revision else label


def untrained_label(label: str) -> str:
    """What `--random-init` calls the model of this label or of this checkpoint."""
    return f"{label.partition('@')[0]}{_UNTRAINED}"


def is_untrained(label: str) -> bool:
    return label.endswith(_UNTRAINED)


def check_label(label: str) -> str:
    """Labels become folder names and spreadsheet cells."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,127}", label) or label == "zarr.json":
        raise ActstoreError(
            f"{label!r} cannot label a model. Give --name with up to 128 letters, digits and _.@+-, "
            "starting with a letter or digit."
        )
    return label


def _label_part(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.@+-]+", "-", text).lstrip("_.@+-")


def step_of(revision: str) -> int | None:
    """The training step in names like `step1000`, `checkpoint-500` and `stage1-step150-tokens1B`."""
    match = re.search(r"(?:step|checkpoint)[-_]?([0-9]+)(k\b)?", revision.lower())
    return int(match[1]) * (1000 if match[2] else 1) if match else None
