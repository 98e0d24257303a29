from functools import cache

import pandas as pd
import pytest

from tests.support.editing import save_with_head


@pytest.fixture(scope="session")
def headed(tmp_path_factory):
    return cache(lambda family: save_with_head(tmp_path_factory.mktemp("headed") / family, family))


@pytest.fixture(scope="session")
def prompts(sample):
    """With answers of one token and of several."""
    texts = [" ".join(text.split()[: 3 + n % 5]) for n, text in enumerate(sample.texts["text"][:8])]
    return pd.DataFrame(
        {"text": texts, "answer": [" the", " zebras"] * 4, "distractor": [" a", " of", " quux", " a"] * 2}
    )
