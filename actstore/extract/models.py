"""A model to extract from: a checkpoint that is loaded when needed, or a model that the caller has loaded."""

import gc
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device

from actstore.extract import loading
from actstore.extract.backends.hooks import HookRunner
from actstore.extract.backends.lens import LensRunner, wrap_in_bridge
from actstore.extract.backends.runner import Runner
from actstore.extract.backends.tracing import TraceRunner, wrap_in_envoy
from actstore.extract.checkpoints import Checkpoint, find_checkpoints
from actstore.extract.families import Architecture
from actstore.extract.kernels import use_onednn
from actstore.extract.names import default_label, step_of, stored_label
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError
from actstore.store.plan import check_label

_RUNNERS: dict[str, Callable[..., Runner]] = {"hf": HookRunner, "transformer-lens": LensRunner, "nnsight": TraceRunner}


class Model(ABC):
    """What can be known without weights, and a way to get a runner."""

    label: str
    config: Any
    backend: str
    compute_dtype: str
    revision: str | None = None
    step: int | None = None

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config)

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def origin(self) -> dict[str, Any]:
        """Provenance. Equal `stamp`s, where there is one, mean equal weights."""

    @abstractmethod
    def weight_bytes(self) -> tuple[int, int]:
        """The memory that its weights take, and how much must still be downloaded."""

    @abstractmethod
    def running(self) -> AbstractContextManager[tuple[Runner, str]]:
        """A runner, and the fingerprint of its weights."""

    def input_embeddings(self) -> np.ndarray:
        with self.running() as (runner, _):
            embeddings = runner.base.get_input_embeddings()
            with align_module_device(embeddings):
                return embeddings.weight.detach().cpu().float().numpy()

    def clean_up(self) -> None:  # noqa: B027
        """Called once its activations are stored."""


class SavedModel(Model):
    def __init__(
        self, name: str, checkpoint: Checkpoint, settings: ExtractSettings, tokenizer: Any, gpu: int | None
    ) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._settings = replace(settings, scheduler=None)  # a client cannot be sent to a worker
        self._downloads = bool(checkpoint.commit) and not checkpoint.has_weights and not settings.random_init
        self.revision = checkpoint.revision
        self.step = None if settings.random_init else step_of(checkpoint.revision or checkpoint.folder.name)
        self.label = check_label(stored_label(name, settings.name, checkpoint.revision, settings.random_init))
        self.backend = settings.backend or "hf"
        if self.backend != "hf" and find_spec(self.backend.replace("-", "_")) is None:
            raise ActstoreError(f"--backend {self.backend} needs its package: install actstore's {self.backend} extra.")
        self.config = loading.load_config(checkpoint, settings.trust_remote_code)
        self._device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self._saved_dtype = self.config.dtype or torch.float32
        automatic = "float32" if gpu is None else _dtype_name(self._saved_dtype)
        self.compute_dtype = automatic if settings.compute_dtype == "auto" else settings.compute_dtype

    def tokenizer(self) -> Any:
        if self._tokenizer is not None:
            return self._tokenizer
        return loading.load_tokenizer(self._checkpoint, self.config, self._settings.trust_remote_code)

    def origin(self) -> dict[str, Any]:
        checkpoint, random_init = self._checkpoint, self._settings.random_init
        return {
            "model": checkpoint.location,
            "commit": checkpoint.commit,
            "random_init": random_init,
            "stamp": checkpoint.stamp + "-random" * random_init,
        }

    def weight_bytes(self) -> tuple[int, int]:
        run, saved = loading.count_parameters(self.config, self._settings.trust_remote_code)
        return run * getattr(torch, self.compute_dtype).itemsize, saved * self._saved_dtype.itemsize * self._downloads

    @contextmanager
    def running(self) -> Iterator[tuple[Runner, str]]:
        # The previous checkpoint may linger in reference cycles, and two need not fit.
        gc.collect()
        torch.cuda.empty_cache()
        settings = self._settings
        with tempfile.TemporaryDirectory(prefix="actstore-offload-") as offload_folder:
            model, absent = loading.load_weights(
                self._checkpoint,
                self.config,
                backend=self.backend,
                dtype=self.compute_dtype,
                device=self._device,
                random_init=settings.random_init,
                trust_remote_code=settings.trust_remote_code,
                max_memory=settings.max_memory_bytes,
                offload_folder=offload_folder,
            )
            fingerprint = loading.fingerprint(model, absent)
            if self.backend == "transformer-lens":
                model = wrap_in_bridge(model, self.tokenizer(), self._checkpoint.location)
            elif self.backend == "nnsight":
                model = wrap_in_envoy(model)
            else:
                use_onednn(model)
            yield _RUNNERS[self.backend](model, self.architecture, settings.final_norm), fingerprint

    def clean_up(self) -> None:
        if self._downloads and self._settings.delete_downloads:
            self._checkpoint.delete_download()


class LoadedModel(Model):
    """Used where and as it is: its device and dtype stay, and so do any hooks or edits."""

    def __init__(self, model: Any, settings: ExtractSettings, tokenizer: Any) -> None:
        self._model, self._settings = model, settings
        libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
        if "transformer_lens" in libraries and hasattr(model, "original_model"):
            self.backend, self._module = "transformer-lens", model.original_model
        elif "nnsight" in libraries:
            if not getattr(model, "dispatched", True):
                model.dispatch()
            self.backend, self._module = "nnsight", model._module
        elif isinstance(model, torch.nn.Module) and hasattr(model, "base_model") and hasattr(model, "config"):
            self.backend, self._module = "hf", model
        else:
            raise ActstoreError(
                f"Cannot extract from a {type(model).__name__}. Give a name, a folder, or a model loaded with "
                "transformers, TransformerLens or nnsight."
            )
        self.config = self._module.config
        self.label = check_label(settings.name or default_label(self.config.name_or_path) or self.config.model_type)
        self.compute_dtype = _dtype_name(self._module.dtype)
        self._tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        for name, conflicts in {
            "revisions": settings.revisions,
            "random_init": settings.random_init,
            "max_memory": settings.max_memory,
            "workers": settings.workers,
            "gpus": settings.gpus is not None,
            "scheduler": settings.scheduler is not None,
            "backend": settings.backend not in (None, self.backend),
            "compute_dtype": settings.compute_dtype not in ("auto", self.compute_dtype),
        }.items():
            if conflicts:
                raise ActstoreError(f"{name} cannot change a model that is already loaded. Pass the model's name.")

    def tokenizer(self) -> Any:
        if self._tokenizer is not None and self.backend != "transformer-lens":
            return self._tokenizer
        # A bridge's tokenizer has been changed to add a BOS, which here is for `bos` to decide.
        name = getattr(self._tokenizer, "name_or_path", None) or self.config.name_or_path
        if not name:
            raise ActstoreError("This model does not say where its tokenizer is. Pass it as `tokenizer`.")
        return loading.load_tokenizer(find_checkpoints(name, None)[0], self.config, self._settings.trust_remote_code)

    def origin(self) -> dict[str, Any]:
        return {"model": self.config.name_or_path, "commit": None, "random_init": False, "stamp": None}

    def weight_bytes(self) -> tuple[int, int]:
        return sum(weight.numel() * weight.element_size() for weight in self._module.parameters()), 0

    @contextmanager
    def running(self) -> Iterator[tuple[Runner, str]]:
        modes = {module: module.training for module in self._module.modules()}
        self._module.eval()  # dropout would make every value random
        try:
            runner = _RUNNERS[self.backend](self._model, self.architecture, self._settings.final_norm)
            yield runner, loading.fingerprint(self._module, set())
        finally:
            for module, training in modes.items():
                module.training = training


def find_models(model: Any, settings: ExtractSettings, tokenizer: Any, gpu: int | None) -> list[Model]:
    if not isinstance(model, str | os.PathLike):
        return [LoadedModel(model, settings, tokenizer)]
    name = os.fspath(model)
    checkpoints = find_checkpoints(name, settings.revisions)
    return [SavedModel(name, checkpoint, settings, tokenizer, gpu) for checkpoint in checkpoints]


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
