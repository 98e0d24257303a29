"""How a corpus's words line up with a model's tokens."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.groups import Groups


@dataclass(frozen=True)
class Alignment:
    """How one model read the corpus: a row per token, and for each word its `first_token` and `stop_token`."""

    tokens: pd.DataFrame
    words: pd.DataFrame

    def tokens_of_words(self, words: np.ndarray) -> Groups:
        return Groups.of_ranges(self.words["first_token"].to_numpy()[words], self.words["stop_token"].to_numpy()[words])
