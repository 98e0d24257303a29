"""Says how a corpus's words line up with a model's tokens. Tokenising makes an `Alignment`, and a store keeps it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.groups import Groups


@dataclass(frozen=True)
class Alignment:
    """One model's tokenisation of a corpus.

    `tokens` has a row for each token. `words` has a row for each word of the corpus, whose tokens are the rows of
    `tokens` from `first_token` up to, but not including, `stop_token`.
    """

    tokens: pd.DataFrame
    words: pd.DataFrame

    def tokens_of_words(self, words: np.ndarray) -> Groups:
        """Return a group of token numbers for each of these word numbers."""
        first_tokens = self.words["first_token"].to_numpy()[words]
        stop_tokens = self.words["stop_token"].to_numpy()[words]
        return Groups.of_ranges(first_tokens, stop_tokens)
