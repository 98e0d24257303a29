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
    """Return the Hub id that a short name stands for, or else the name unchanged."""
    return SHORT_NAMES.get(_OTHER_SPELLINGS.get(name.lower(), name.lower()), name)


def default_label(name: str) -> str:
    """Return the last part of a Hub id or path, in lower case and with only the characters of a label."""
    return _label_part(name.rstrip("/").rpartition("/")[2].lower())


def stored_label(
    model: str, name: str | None, revision: str | None, random_init: bool, adapter: str | None = None
) -> str:
    """Return a model's label in a store, such as `gpt2`, `gpt2+adapter`, `gpt2@random` or `pythia-70m@step1000`.

    `name` is the label that the user chose, if any. A revision is added to it too.
    """
    if name:
        label = name
    else:
        parts = [model, adapter] if adapter else [model]
        # A path such as `.` shows its folder's name only once it is resolved.
        label = "+".join(default_label(part) or default_label(str(Path(part).resolve())) for part in parts)
        if random_init:
            label += _UNTRAINED
    return f"{label}@{_label_part(revision)}" if revision else label


def untrained_label(label: str) -> str:
    """Return the label that `--random-init` gives this model, such as `gpt2@random` for `gpt2@step10`."""
    return f"{label.partition('@')[0]}{_UNTRAINED}"


def is_untrained(label: str) -> bool:
    return label.endswith(_UNTRAINED)


def check_label(label: str, owner: str = "model", remedy: str = "Give --name") -> str:
    """Return the label, or refuse it if it is not safe as a folder's name and as a spreadsheet cell."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,127}", label) or label == "zarr.json":
        raise ActstoreError(
            f"{label!r} cannot label a {owner}. {remedy} with up to 128 letters, digits and _.@+-, "
            "starting with a letter or digit."
        )
    return label


def _label_part(text: str) -> str:
    """Replace the characters that a label cannot hold with hyphens, and drop any leading punctuation."""
    return re.sub(r"[^A-Za-z0-9_.@+-]+", "-", text).lstrip("_.@+-")


def step_of(revision: str) -> int | None:
    """Return the training step in a name like `step1000`, `checkpoint-500` or `stage1-step150k-tokens1B`, if any."""
    match = re.search(r"(?:step|checkpoint)[-_]?([0-9]+)(k\b)?", revision.lower())
    if match is None:
        return None
    digits, in_thousands = match.groups()
    return int(digits) * 1000 if in_thousands else int(digits)
