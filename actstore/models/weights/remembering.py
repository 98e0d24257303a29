"""Remembers what was proved about a model that the caller loaded, from one call to the next, while it is unchanged.

Every call describes the model afresh: its weights, buffers, configs and other attributes, its code, and its output for
a fixed input. The proofs of an earlier call are used only if all of that is the same. A user's hook or `forward` can
read a state that no such description shows, so nothing is remembered about a model that has one.
"""

import hashlib
import inspect
import io
import json
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from actstore.compute.checksums import checksum
from actstore.models.anatomy.parts import leading_tensor
from actstore.models.backends.hooks import HookRunner
from actstore.models.identity import FIXED_IDS
from actstore.models.kernels import without_cudnn_attention
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window
from actstore.models.weights.fingerprints import tensor_bytes

# `transformers_modules` has the code that comes with a checkpoint.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "tokenizers", "peft", "numpy", *sys.stdlib_module_names}


class _Remembered(NamedTuple):
    state: str  # a digest of the model as it was
    proofs: bytes  # pickled with paths in place of modules, so that they keep no part of the model alive


_remembered: WeakKeyDictionary[torch.nn.Module, _Remembered] = WeakKeyDictionary()


@contextmanager
def remembering_proofs(runner: HookRunner, fingerprints: tuple[str, ...]) -> Iterator[None]:
    """Give a runner the earlier proofs that still hold for its model, and keep its proofs when the block ends."""
    model = runner.model
    state = _digest_of_state(runner, fingerprints)
    earlier = _remembered.get(model)
    if earlier and earlier.state == state:
        runner.proofs = _ProofsUnpickler(model, earlier.proofs).load()
    yield
    if state:
        _remembered[model] = _Remembered(state, _ProofsPickler(model).dumps(runner.proofs))


def digest_of_settings(runner: Any) -> str:
    """Hash what decides a loaded model's logits beside its weights, in a way that holds from one process to the next.

    That is its config and its modules' plain attributes. A user's hook or `forward` shows in a fixed input's logits.
    """
    model = runner.model
    described: list[Any] = [model.config.to_dict()]
    has_users_code = False
    for module in model.modules():
        attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        described.append({name: value for name, value in attributes.items() if isinstance(value, int | float | str)})
        has_users_code |= bool(module._forward_hooks or module._forward_pre_hooks or "forward" in attributes)
    if has_users_code:
        ids = torch.tensor(FIXED_IDS[None] % runner.architecture.vocabulary, device=runner.device)
        with torch.inference_mode():
            described.append(checksum(tensor_bytes(leading_tensor(model(input_ids=ids)))))
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:20]


def _digest_of_state(runner: HookRunner, fingerprints: tuple[str, ...]) -> str | None:
    """Hash all that decides what a model computes. Return None if that cannot be known."""
    modules = [(type(module), type(module).forward, _attributes_of(module)) for module in runner.model.modules()]
    global_hooks = (torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks)
    try:
        description = _StatePickler(runner.model).dumps((fingerprints, modules, global_hooks))
        output = _fixed_output(runner)
    except Exception:  # an attribute may refuse pickling in any way, and the trial explains a model that fails to run
        return None
    return hashlib.sha256(description + tensor_bytes(output).tobytes()).hexdigest()


def _attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's attributes, hooks included. Most are empty dictionaries, which are left out for speed."""
    return {name: value for name, value in vars(module).items() if not isinstance(value, dict) or value}


def _fixed_output(runner: HookRunner) -> Any:
    """Return the last layer's values for the sketches' input. They show a patched library function, or autocast."""
    window = Window(FIXED_IDS % runner.architecture.vocabulary, FIXED_IDS)
    with torch.inference_mode(), without_cudnn_attention():
        return leading_tensor(runner.root(**runner.inputs(Batch.of([[window]]))))


class _ProofsPickler(pickle.Pickler):
    """Pickles an object with paths in place of a model's modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._buffer = io.BytesIO()
        self._paths = {id(module): path for path, module in model.named_modules()}
        super().__init__(self._buffer)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._buffer.getvalue()

    def persistent_id(self, value: Any) -> str | None:
        return self._paths.get(id(value))


class _ProofsUnpickler(pickle.Unpickler):
    """Reads what `_ProofsPickler` wrote, and puts the model's modules back."""

    def __init__(self, model: torch.nn.Module, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._modules = dict(model.named_modules())

    def persistent_load(self, path: str) -> torch.nn.Module:
        return self._modules[path]


class _StatePickler(_ProofsPickler):
    """Pickles modules' attributes for comparison, with a short description in place of each tensor, class or function.

    It refuses any class or function that is not a library's.
    """

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.Tensor):
            is_in_fingerprints = isinstance(value, torch.nn.Parameter)
            content = None if is_in_fingerprints else checksum(tensor_bytes(value))
            return f"{value.dtype} {value.shape} {value.device} {content}"
        if isinstance(value, type) or inspect.isfunction(value) or inspect.ismethod(value):
            code = getattr(value, "__func__", value)
            if not _is_from_library(code):
                raise pickle.PicklingError(f"{code} is the user's own")
            return f"{code.__qualname__} {id(code)}"
        return super().persistent_id(value)


def _is_from_library(code: Any) -> bool:
    """Tell whether a library defines this class or function, and any function whose name it has taken."""
    modules = [code.__module__]
    if inspect.isfunction(code):
        modules.append(code.__globals__.get("__name__"))  # `functools.wraps` gives a wrapper another's `__module__`
    return all(str(module).partition(".")[0] in _LIBRARIES for module in modules)
