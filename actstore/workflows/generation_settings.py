"""Declares the settings of `generate`, apart from its code, so that the command line can list them quickly."""

from dataclasses import dataclass

from actstore.causal.settings import Decoding
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError
from actstore.settings import setting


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
        self.decoding.check()
        if self.spacing != "natural" or self.context != "text":
            raise ActstoreError("Prompts take no --spacing or --context.")

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.max_new_tokens, self.temperature, self.top_p, self.samples, self.seed)
