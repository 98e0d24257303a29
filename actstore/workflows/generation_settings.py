"""The settings of generation."""

from dataclasses import dataclass

from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError
from actstore.settings import setting

MAX_SAMPLES = 1000


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ExtractSettings):
    max_new_tokens: int = setting(64, "The most tokens of a reply.", "N")
    temperature: float = setting(0.0, "0 takes the likeliest token.", "T")
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this much probability.", "SHARE")
    samples: int = setting(1, "Replies to each prompt.", "N")
    seed: int = setting(0, "With the prompt and the sample's number, it gives each reply's own seed.", "N")

    def __post_init__(self) -> None:
        super().__post_init__()
        for holds, rule in (
            (self.max_new_tokens >= 1, "--max-new-tokens must be at least 1"),
            (self.temperature == 0 or 1e-6 <= self.temperature <= 100, "--temperature must be from 0 to 100"),
            (0 < self.top_p <= 1, "--top-p must be above 0, and at most 1"),
            (1 <= self.samples <= MAX_SAMPLES, f"--samples must be from 1 to {MAX_SAMPLES:,}"),
            (self.temperature or (self.samples, self.top_p) == (1, 1), "--samples and --top-p need a --temperature"),
            ((self.spacing, self.context) == ("natural", "text"), "Prompts take no --spacing or --context"),
        ):
            if not holds:
                raise ActstoreError(f"{rule}.")
