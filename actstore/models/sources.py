"""Describes where a model comes from: a checkpoint that is loaded when needed, or an object that the caller loaded.

Commands plan their work from a `ModelSource`, which needs no weights, and then load it through `opening.py`.
"""

import gc
import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from actstore.compute.cores import limit_tokenizer_threads
from actstore.compute.gpus import oldest_capability
from actstore.compute.hardware import Hardware, survey
from actstore.compute.memory import free_memory
from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import TOKEN_IDS, Corpus
from actstore.messages import ActstoreError
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.lens import LensRunner, wrap_in_bridge
from actstore.models.backends.runner import Runner, running_part
from actstore.models.backends.tracing import TraceRunner, wrap_in_envoy
from actstore.models.finding.checkpoints import Checkpoint, find_checkpoints
from actstore.models.finding.names import check_label, default_label, step_of, stored_label
from actstore.models.kernels import use_fast_kernels
from actstore.models.loaded import LoadedModel
from actstore.models.memory.capacity import MemoryPlan, Workload, plan_memory, refuse_if_text_too_long
from actstore.models.memory.footprint import Footprint
from actstore.models.settings import ModelSettings
from actstore.models.structure.architecture import Architecture, first_position_in, require_text_model
from actstore.models.structure.classes import (
    describe_attention,
    dtype_name,
    empty_model,
    model_class,
    quantisation_name,
)
from actstore.models.structure.components import ComponentOutline, outline_component
from actstore.models.structure.layers import expected_layers
from actstore.models.text.replies import TokenVocabulary, align_replies
from actstore.models.text.tokenising import leading_token, tokenise
from actstore.models.text.windows import Windows
from actstore.models.weights import loading
from actstore.models.weights.adapters import add_adapter, require_peft, without_wrapper
from actstore.models.weights.fingerprints import fingerprints
from actstore.models.weights.remembering import remembering_proofs
from actstore.points import OUTPUTS, STREAM_WIDE, is_path

_RUNNERS: dict[str, Callable[..., Runner]] = {"hf": HookRunner, "transformer-lens": LensRunner, "nnsight": TraceRunner}
_loaded_weights: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # those that are not yet freed
# The tokenizers that were loaded for users' models, each with the stamp of its files.
_loaded_tokenizers: WeakKeyDictionary[torch.nn.Module, tuple[str, Any]] = WeakKeyDictionary()
BEING_EDITED: WeakSet[torch.nn.Module] = WeakSet()  # users' models on which `editing` has edits in force
_FIXED_TEXT = "The Cat sat on a mat, and then she slept."
_installed_version = cache(version)  # each look-up searches the disk


class ModelSource(ABC):
    """Describes a model as far as that is possible without its weights, and provides a way to load them."""

    settings: ModelSettings
    label: str
    config: Any
    backend: str
    compute_dtype: str | None  # None where it is left to the plan
    revision: str | None = None
    step: int | None = None
    download_bytes = 0  # of weights that are not yet in the cache
    with_head = False  # load the language-model head too
    reads_text = True  # False where it is given only token ids, and so needs no tokenizer
    with_gradients = False  # keep PyTorch's own kernels, which can be differentiated

    @abstractmethod
    def load_tokenizer(self) -> Any: ...

    @abstractmethod
    def generation_config(self) -> Any:
        """Return the model's `GenerationConfig`, or None if it cannot generate."""

    @abstractmethod
    def origin(self) -> dict[str, Any]:
        """Return where the model came from, for a store's provenance. Equal `stamp`s, if any, mean equal files."""

    @abstractmethod
    def survey(self, *, assume_gpus: bool = False) -> Hardware:
        """Return the hardware that the model can run on, with its free memory."""

    @abstractmethod
    def plan_memory(self, workload: Workload, hardware: Hardware, compute_dtype: str | None) -> MemoryPlan:
        """Plan where the model goes and in which type. A `compute_dtype` of None leaves the choice open."""

    @abstractmethod
    def loaded(self, memory: MemoryPlan) -> AbstractContextManager[LoadedModel]:
        """Return a context in which the model is loaded as `memory` plans, and ready to run."""

    @cached_property
    def tokenizer(self) -> Any:
        """Return the tokenizer, which is loaded on first use."""
        limit_tokenizer_threads()
        return self.load_tokenizer()

    def forget_tokenizer(self) -> None:
        """Drop the cached tokenizer to free its memory. It is loaded again when it is next used."""
        vars(self).pop("tokenizer", None)

    @property
    @abstractmethod
    def architecture(self) -> Architecture: ...

    @property
    def quantisation(self) -> str | None:
        return quantisation_name(self.config)

    @property
    def max_length(self) -> int:
        """Return the most tokens in a window: `--max-length`, or else the model's own limit."""
        limit = self.architecture.max_length
        if (self.settings.max_length or limit) > limit:
            raise ActstoreError(f"--max-length is above this model's limit of {limit} tokens.")
        return self.settings.max_length or limit

    @cached_property
    def tokenizer_digest(self) -> str:
        """Return a hash of the whole tokenizer. Models with equal ones read every text as the same tokens."""
        tokenizer = self.tokenizer
        definition = tokenizer.backend_tokenizer.to_str() if getattr(tokenizer, "is_fast", False) else ""
        parts = self._leading_token, definition, tokenizer.chat_template, tokenizer.special_tokens_map
        if self.settings.template_options:
            return hashlib.sha256(repr((parts, self.settings.template_options)).encode()).hexdigest()[:32]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    @cached_property
    def token_sketch(self) -> str:
        """Return a hash of a sample of the vocabulary, and of the ids of a fixed text.

        Unlike `tokenizer_digest`, it stays the same over library versions and when a padding token is added.
        """
        vocabulary = self.tokenizer.backend_tokenizer
        size = vocabulary.get_vocab_size(with_added_tokens=False)
        sample = [vocabulary.id_to_token(token_id) for token_id in range(0, size, max(1, size // 1000))]
        ids = self.tokenizer(_FIXED_TEXT, add_special_tokens=False)["input_ids"]
        return hashlib.sha256(repr((sample, ids)).encode()).hexdigest()[:32]

    def align(self, corpus: Corpus, *, continued: bool = False) -> Alignment:
        """Tokenise a corpus and align its tokens with its words. Every command turns text into ids here.

        Text that comes with token ids keeps them. `continued` says that a reply or an answer will follow each text.
        """
        tokenise_text = partial(
            tokenise,
            tokenizer=self.tokenizer,
            spacing=self.settings.spacing,
            leading=self._leading_token,
            template_options=self.settings.options_for_template,
            continued=continued,
        )
        if TOKEN_IDS not in corpus.spans:
            return tokenise_text(corpus)
        if self.settings.spacing != "natural":
            raise ActstoreError("Token ids are read as they are. Leave out --spacing words.")
        return align_replies(corpus, self.vocabulary, tokenise_text, self._leading_token)

    @property
    def vocabulary(self) -> TokenVocabulary:
        """Return the tokenizer with the number of ids and its sketch, for reading text that comes as ids."""
        return TokenVocabulary(
            self.tokenizer, max(self.architecture.vocabulary, len(self.tokenizer)), self.token_sketch
        )

    def windows(self, alignment: Alignment) -> Windows:
        """Cut tokenised texts into windows that the model can take, and refuse ids that it does not have.

        An adapter may bring further tokens, so with one the ids are not checked.
        """
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", None)
        if vocabulary and not self.origin()["adapter"] and alignment.tokens["token_id"].max() >= vocabulary:
            raise ActstoreError(
                f"The tokenizer gives ids beyond the model's {vocabulary:,}: they do not belong together."
            )
        return Windows(alignment.tokens, self.max_length, self.architecture.causal)

    def library_versions(self) -> dict[str, str]:
        """Return the versions of the libraries that decide what the model computes."""
        names = ["torch", "transformers", "tokenizers"]
        if self.backend != "hf":
            names.append(self.backend)
        return {name: _installed_version(name) for name in names}

    @abstractmethod
    def modules(self) -> torch.nn.Module:
        """Return the model, or one of its shape without weights."""

    def width_of(self, component: str) -> int:
        """Return the likely width of a component. Only the trial can tell for sure."""
        if component in OUTPUTS:
            return 1
        if component in STREAM_WIDE:
            return self.architecture.width
        if component == "attn":
            return self.architecture.attn_width
        if component == "router":
            return self.architecture.n_experts
        return self._outline_of(component).width

    def layers_of(self, component: str) -> range:
        """Return the likely layers of a component, or refuse one that the model cannot have."""
        layers = expected_layers(component, self.architecture, self.backend)
        return self._outline_of(component).layers if is_path(component) else layers

    def require_components(self, components: Iterable[str]) -> None:
        """Refuse components that the model cannot have, and have it loaded with its head if any needs that."""
        for component in set(components):
            self.layers_of(component)
            is_in_head = self.backend == "hf" and is_path(component) and self._outline_of(component).is_in_head
            if is_in_head or component in OUTPUTS:
                self.require_head()

    def _outline_of(self, component: str) -> ComponentOutline:
        """Outline `mlp_hidden`, a module path or a hook name, once."""
        if component not in self._component_outlines:
            model = self.modules()
            # An adapter's modules, and TransformerLens's hooks, are there only once the model is loaded.
            is_whole = self.backend != "transformer-lens" and not self.origin()["adapter"]
            outline = outline_component(
                model, running_part(model), self.architecture, component, must_be_module=is_whole
            )
            self._component_outlines[component] = outline
        return self._component_outlines[component]

    @cached_property
    def _component_outlines(self) -> dict[str, ComponentOutline]:
        return {}

    def require_head(self) -> None:
        """Have the model loaded with its language-model head. Call this before its memory is planned."""
        if self.config.is_encoder_decoder or self.backend != "hf":
            raise ActstoreError("This needs the output of a causal or masked language model, through the hf backend.")
        self.with_head = True
        vars(self).pop("_outline", None)  # a cached footprint would lack the head

    def clean_up(self) -> None:  # noqa: B027
        """Delete any files that were needed only for this run. It is called once the work has succeeded."""

    @property
    def _leading_token(self) -> int | None:
        """Return the id of the token to put before every text, or None if none is added."""
        return leading_token(self.tokenizer, self.config, self.settings.bos)


class SavedModel(ModelSource):
    """A checkpoint on disk or on the Hub, which actstore loads itself."""

    def __init__(self, name: str, checkpoint: Checkpoint, settings: ModelSettings, tokenizer: Any) -> None:
        """Load the checkpoint's config and check it. `name` is as the user typed it, and `tokenizer` may be None."""
        self._checkpoint = checkpoint
        self._given_tokenizer = tokenizer
        self.settings = settings
        self._needs_download = bool(checkpoint.commit) and not checkpoint.has_weights and not settings.random_init
        self.revision = checkpoint.revision
        trained = checkpoint.adapter or checkpoint
        self.step = None if settings.random_init else step_of(checkpoint.revision or trained.folder.name)
        self.label = check_label(
            stored_label(name, settings.name, checkpoint.revision, settings.random_init, settings.adapter)
        )
        if checkpoint.adapter and not settings.random_init:
            require_peft(checkpoint.adapter)
        self.backend = settings.backend or "hf"
        if self.backend != "hf" and find_spec(self.backend.replace("-", "_")) is None:
            raise ActstoreError(f"--backend {self.backend} needs its package: install actstore's {self.backend} extra.")
        self.config = loading.load_config(checkpoint, settings.trust_remote_code)
        require_text_model(self.config)
        self.compute_dtype = None if settings.compute_dtype == "auto" else settings.compute_dtype

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle for a worker, without the cached tokenizer or a Dask client."""
        state = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return state | {"settings": replace(self.settings, scheduler=None)}

    @property
    def architecture(self) -> Architecture:
        return self._outline[0]

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def download_bytes(self) -> int:  # type: ignore[override]
        return self._footprint.download_bytes if self._needs_download else 0

    def load_tokenizer(self) -> Any:
        if self._given_tokenizer is not None:
            return self._given_tokenizer
        return loading.load_tokenizer(self._checkpoint, self.config, self.settings.trust_remote_code)

    def generation_config(self) -> Any:
        return loading.load_generation_config(self._checkpoint, self.config)

    def origin(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        random_init = self.settings.random_init
        return {
            "model": checkpoint.location,
            "adapter": checkpoint.adapter.location if checkpoint.adapter and not random_init else None,
            "commit": checkpoint.commit,
            "random_init": random_init,
            "stamp": f"{checkpoint.stamp}-random" if random_init else checkpoint.stamp,
        }

    def survey(self, *, assume_gpus: bool = False) -> Hardware:
        return survey(self.settings, assume_gpus=assume_gpus)

    def plan_memory(self, workload: Workload, hardware: Hardware, compute_dtype: str | None) -> MemoryPlan:
        return plan_memory(self._footprint, workload, hardware, self.settings, compute_dtype)

    @contextmanager
    def loaded(self, memory: MemoryPlan) -> Iterator[LoadedModel]:
        """Load the weights and any adapter, fingerprint them, and wrap the model for its backend."""
        if _loaded_weights:  # the previous checkpoint lingers in reference cycles, and two need not fit
            gc.collect()
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory(prefix="actstore-offload-") as offload_folder:
            model, absent = loading.load_weights(
                self._checkpoint, self.config, self.settings, memory, offload_folder, self.with_head
            )
            if self._checkpoint.adapter and not self.settings.random_init:
                add_adapter(model, self._checkpoint.adapter)
            _loaded_weights.update({id(weight): weight for weight in model.parameters()})
            hashes = fingerprints(model, absent)
            if self.backend == "transformer-lens":
                model = wrap_in_bridge(model, self.tokenizer, self._checkpoint.config_location)
            elif self.backend == "nnsight":
                model = wrap_in_envoy(model)
            elif not self.with_gradients:
                use_fast_kernels(model)
            yield LoadedModel(_RUNNERS[self.backend](model, self.architecture, self.settings.final_norm), hashes)

    def modules(self) -> torch.nn.Module:
        build = partial(empty_model, config=self.config, trust_remote_code=self.settings.trust_remote_code)
        with loading.explaining_failures(self._checkpoint):
            try:
                return build(model_class(self.config, with_head=True))
            except ValueError:  # transformers has no language model of this type
                return build(model_class(self.config, with_head=False))

    def clean_up(self) -> None:
        """Delete the weights that this command downloaded, if `--delete-downloads` asks for that."""
        if self._needs_download and self.settings.delete_downloads:
            self._checkpoint.delete_download()

    @property
    def _footprint(self) -> Footprint:
        return self._outline[1]

    @cached_property
    def _outline(self) -> tuple[Architecture, Footprint]:
        """Return the architecture and the footprint, which are found together from one empty model."""
        with_head = self.with_head or self.backend != "hf"
        return loading.outline(self._checkpoint, self.config, self.settings, with_head)


class CallersModel(ModelSource):
    """A model that the caller has loaded. It keeps its device and dtype, and any hooks or edits."""

    def __init__(self, model: Any, settings: ModelSettings, tokenizer: Any) -> None:
        """Work out the model's backend, and refuse any setting that would need it to be loaded differently."""
        model = without_wrapper(model)
        self._model = model  # as its backend runs it; `_module` is the transformers model within
        self.settings = settings
        libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
        if "transformer_lens" in libraries and hasattr(model, "original_model"):
            self.backend = "transformer-lens"
            self._module = model.original_model
        elif "nnsight" in libraries:
            if not getattr(model, "dispatched", True):
                model.dispatch()
            self.backend = "nnsight"
            self._module = model._module
        elif isinstance(model, torch.nn.Module) and hasattr(model, "base_model") and hasattr(model, "config"):
            self.backend = "hf"
            self._module = model
        else:
            raise ActstoreError(
                f"Cannot extract from a {type(model).__name__}. Give a name, a folder, or a model loaded with "
                "transformers, TransformerLens or nnsight."
            )
        self.config = self._module.config
        require_text_model(self.config)
        self.label = check_label(settings.name or default_label(self.config.name_or_path) or self.config.model_type)
        self.compute_dtype = dtype_name(self._module.dtype)
        self._given_tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        conflicts = {
            "revisions": settings.revisions,
            "adapter": settings.adapter,
            "random_init": settings.random_init,
            "max_memory": settings.max_memory,
            "workers": settings.workers,
            "gpus": settings.gpus is not None,
            "scheduler": settings.scheduler is not None,
            "backend": settings.backend not in (None, self.backend),
            "compute_dtype": settings.compute_dtype not in ("auto", self.compute_dtype),
        }
        for name, is_conflict in conflicts.items():
            if is_conflict:
                raise ActstoreError(f"{name} cannot change a model that is already loaded. Pass the model's name.")

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, first_position_in(self._module))

    def load_tokenizer(self) -> Any:
        """Return the tokenizer that came with the model, or else the one that its name leads to.

        That one is loaded again only if its files have changed.
        """
        if self._given_tokenizer is not None and self.backend != "transformer-lens":
            return self._given_tokenizer
        # A bridge's tokenizer has been changed to add a BOS, which here is for `bos` to decide.
        name = getattr(self._given_tokenizer, "name_or_path", None) or self.config.name_or_path
        if not name:
            raise ActstoreError("This model does not say where its tokenizer is. Pass it as `tokenizer`.")
        checkpoint = find_checkpoints(name, None)[0]
        stamp = checkpoint.stamp
        earlier_stamp, tokenizer = _loaded_tokenizers.get(self._module, (None, None))
        if stamp != earlier_stamp:
            tokenizer = loading.load_tokenizer(checkpoint, self.config, self.settings.trust_remote_code)
            _loaded_tokenizers[self._module] = (stamp, tokenizer)
        return tokenizer

    def generation_config(self) -> Any:
        return getattr(self._module, "generation_config", None)

    def modules(self) -> torch.nn.Module:
        return self._module

    def require_head(self) -> None:
        super().require_head()
        if self._module.get_output_embeddings() is None:
            raise ActstoreError(
                "This model has no output head. Load it with AutoModelForCausalLM or AutoModelForMaskedLM."
            )

    def origin(self) -> dict[str, Any]:
        return {"model": self.config.name_or_path, "adapter": None, "commit": None, "random_init": False, "stamp": None}

    def survey(self, *, assume_gpus: bool = False) -> Hardware:
        """Return the devices that the weights are on. Of several GPUs, the fullest one's free memory counts."""
        gpus = {weight.device.index for weight in self._module.parameters() if weight.is_cuda}
        if not gpus:
            return Hardware(free_memory())
        torch.cuda.empty_cache()
        gpu_bytes = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        return Hardware(free_memory(), min(gpus), gpu_bytes, capability=oldest_capability(sorted(gpus)))

    def plan_memory(self, workload: Workload, hardware: Hardware, compute_dtype: str | None) -> MemoryPlan:
        """Return a plan that leaves the model as it is, and refuses only a text that is too long to fit."""
        weight_bytes = sum(weight.numel() * weight.element_size() for weight in self._module.parameters())
        room = hardware.host_bytes if hardware.gpu is None else hardware.gpu_bytes
        dtype = dtype_name(self._module.dtype)
        pair_bytes = describe_attention(self._module, self.architecture).bytes_per_token_pair(dtype, hardware)
        plan = MemoryPlan(dtype, hardware.gpu, weight_bytes, room, hardware.host_bytes, pair_bytes)
        return refuse_if_text_too_long(plan, workload)

    @contextmanager
    def loaded(self, memory: MemoryPlan) -> Iterator[LoadedModel]:
        """Yield the model in evaluation mode, with the proofs that still hold. Then restore each module's own mode."""
        modes = {module: module.training for module in self._module.modules()}
        if self._module in BEING_EDITED:
            raise ActstoreError("actstore cannot run a model within `editing`. Give the edits to the command instead.")
        self._module.eval()  # dropout would make every value random
        try:
            runner = _RUNNERS[self.backend](self._model, self.architecture, self.settings.final_norm)
            hashes = fingerprints(self._module)
            with ExitStack() as remembering:
                if self.backend == "hf":  # the other backends put code of their own on the model
                    remembering.enter_context(remembering_proofs(cast(HookRunner, runner), hashes))
                yield LoadedModel(runner, hashes)
        finally:
            for module, training in modes.items():
                module.training = training
