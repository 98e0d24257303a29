"""Prepares a user's own model for hooks that stay on it while the user calls it. `Monitor` and `editing` do that."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from actstore.messages import ActstoreError
from actstore.models.backends.hooks import HookRunner
from actstore.models.checking.trial import Trial
from actstore.models.memory.capacity import Workload
from actstore.models.opening import IN_THIS_PROCESS, open_model
from actstore.models.sources import BEING_EDITED, CallersModel
from actstore.models.text.windows import Windows
from actstore.points import Point

_TRIAL_IDS = np.arange(5, 17)  # arbitrary tokens to check the model on
# Above 1, each of these settings stops generation from taking one token at a time.
_SEVERAL_TOKENS_AT_ONCE = ("prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size")


def checked_runner(source: CallersModel, points: Sequence[Point]) -> tuple[HookRunner, Trial]:
    """Run the trial at these points, without any edits that `editing` has put on the model, and return its runner."""
    tokens = pd.DataFrame({"text": 0, "token_id": _TRIAL_IDS % source.architecture.vocabulary, "special": False})
    windows = Windows(tokens, source.max_length, True)
    workload = Workload(source.architecture.width, 0)
    with being_edited(source.modules(), False), open_model(source, workload, cluster=IN_THIS_PROCESS) as opened:
        trial = opened.run_trial(windows, np.arange(1), points=points)
        runner: Any = opened.engine.call(lambda loaded: loaded.runner)
    return runner, trial


@contextmanager
def being_edited(model: torch.nn.Module, is_edited: bool) -> Iterator[None]:
    """Say whether the edits that `editing` has put on a model are in force, until the block ends."""
    was_edited = model in BEING_EDITED
    (BEING_EDITED.add if is_edited else BEING_EDITED.discard)(model)
    try:
        yield
    finally:
        (BEING_EDITED.add if was_edited else BEING_EDITED.discard)(model)


def wrap_generate(model: Any, wrapper: Callable[..., Any]) -> ExitStack:
    """Have `model.generate(...)` call `wrapper(generate, ...)`, until the returned stack is closed."""
    undo = ExitStack()
    if hasattr(model, "generate"):
        if "generate" in vars(model):  # something else has wrapped it already
            undo.callback(setattr, model, "generate", model.generate)
        else:
            undo.callback(delattr, model, "generate")
        model.generate = partial(wrapper, model.generate)
    return undo


def effective_config(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the model's generation config, overridden by any config and keywords in a call of `generate`."""
    config = copy.copy(model.generation_config)
    given = kwargs.get("generation_config")
    if not given and len(args) > 1:
        given = args[1]
    if given:
        vars(config).update({name: value for name, value in vars(given).items() if value is not None})
    vars(config).update(kwargs)
    return config


def require_one_token_at_a_time(config: Any, follower: str) -> None:
    """Refuse an `effective_config` whose passes do not each add one token. `follower` names what needs them to."""
    has_such_setting = any((getattr(config, name, None) or 1) > 1 for name in _SEVERAL_TOKENS_AT_ONCE)
    if has_such_setting or getattr(config, "assistant_model", None) is not None:
        raise ActstoreError(f"{follower} follows one token at a time, so no assistant, look-up or chunked prefill.")


def count_cached_tokens(arguments: dict[str, Any], n_new: int) -> int:
    """Count the tokens that earlier calls left in the cache of a pass with these arguments and `n_new` tokens."""
    cache = arguments.get("past_key_values")
    if cache is None:
        return 0
    mask: Any = arguments.get("attention_mask")
    if torch.is_tensor(mask) and mask.ndim == 2:
        return max(int(mask.shape[1]) - n_new, 0)
    return int(cache.get_seq_length())
