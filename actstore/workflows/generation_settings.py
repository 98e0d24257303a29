"""Declares the settings of `generate`, apart from its code, so that the command line can list them quickly."""

from dataclasses import dataclass

from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError
from actstore.settings import setting

MAX_SAMPLES = 1000


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ExtractSettings):
    """How to sample replies, as well as how to extract their activations."""

    reads_completions = False

    max_new_tokens: int = setting(64, "The largest number of tokens in a reply.", "N")
    temperature: float = setting(0.0, "The sampling temperature. 0 always takes the likeliest token.", "T")
    top_p: float = setting(1.0, "Sample only from the likeliest tokens whose probabilities add up to this.", "SHARE")
    samples: int = setting(1, "How many replies to generate for each prompt.", "N")
    seed: int = setting(0, "The random seed. Each reply's own seed comes from this, its prompt and its number.", "N")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.max_new_tokens >= 1:
            raise ActstoreError("--max-new-tokens must be at least 1.")
        if not (self.temperature == 0 or 1e-6 <= self.temperature <= 100):
            raise ActstoreError("--temperature must be from 0 to 100.")
        if not 0 < self.top_p <= 1:
            raise ActstoreError("--top-p must be above 0, and at most 1.")
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise ActstoreError(f"--samples must be from 1 to {MAX_SAMPLES:,}.")
        if self.temperature == 0 and (self.samples != 1 or self.top_p != 1):
            raise ActstoreError("--samples and --top-p need a --temperature.")
        if self.spacing != "natural" or self.context != "text":
            raise ActstoreError("Prompts take no --spacing or --context.")
