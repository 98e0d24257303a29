"""Gives the autoencoders of SAELens and of sparsify one interface. All their encoding is the libraries' own."""

from __future__ import annotations

import copy
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse

from actstore.corpus.tables import digest_of
from actstore.groups import blocks
from actstore.messages import ActstoreError
from actstore.models.weights.fingerprints import weight_checksums

_BLOCK_BYTES = 64 << 20  # of one block's features, while they are dense
_MOST_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Training:
    """What an autoencoder records of the activations that it was trained on. None means that it does not say."""

    hook_name: str | None = None
    target_hook_name: str | None = None  # of a transcoder
    head: int | None = None  # if it reads one attention head
    model_names: tuple[str, ...] = ()  # each a name of the same model
    has_bos: bool | None = None
    context_tokens: int | None = None
    is_centred: bool = False  # TransformerLens had subtracted each vector's own mean from the residual stream
    lacks_scaling: bool = False  # its inputs were scaled by a factor that was not saved with it


@dataclass(frozen=True)
class Autoencoder(ABC):
    """A trained autoencoder or transcoder. `location` is where it was loaded from, if that is known."""

    library: ClassVar[str]
    module: Any
    location: str | None
    training: Training

    @property
    @abstractmethod
    def input_width(self) -> int: ...

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    @abstractmethod
    def is_transcoder(self) -> bool: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Save it as its library does."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return the settings that can change its features."""

    @abstractmethod
    def _encode(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the dense `(rows, features)` strengths."""

    @abstractmethod
    def _reconstruct(self, rows: torch.Tensor) -> torch.Tensor:
        """Return its prediction of the rows or, for a transcoder, of their targets."""

    @abstractmethod
    def _decode(self, strengths: torch.Tensor) -> torch.Tensor:
        """Return the rows that `(rows, features)` strengths stand for. Refuse if those depend on more than that."""

    @property
    def has_decoder(self) -> bool:
        return self.module.W_dec is not None

    @cached_property
    def digest(self) -> str:
        """Hash its weights and settings, so that it is known again wherever it is loaded from."""
        buffers = [buffer.detach().float().cpu().numpy().ravel() for buffer in self.module.buffers()]
        described = json.dumps([weight_checksums(self.module), self._settings()], sort_keys=True, default=str)
        return digest_of([self.library, described], *buffers)

    def on(self, device: str) -> Self:
        """Return the autoencoder on a device. One that is elsewhere is copied, since it may be the caller's."""
        if self._weight.device == torch.device(device):
            return self
        return replace(self, module=copy.deepcopy(self.module).to(device))

    def features(self, rows: np.ndarray) -> sparse.csr_array:
        """Encode `(rows, input_width)` values, a block at a time, as a float32 `(rows, features)` matrix."""
        pieces = []
        for block in self._blocks(len(rows)):
            with torch.no_grad():
                strengths = self._encode(self._as_input(rows[block]))
                row_numbers, columns = strengths.nonzero(as_tuple=True)
                values = strengths[row_numbers, columns].float().cpu().numpy()
            coordinates = (row_numbers.cpu().numpy(), columns.cpu().numpy())
            pieces.append(sparse.csr_array((values, coordinates), shape=strengths.shape))
        features = sparse.vstack(pieces, format="csr")
        if not np.isfinite(features.data).all():
            raise ActstoreError("The autoencoder gives NaN or infinity. Check its weights, or load it in float32.")
        return features

    def strengths_of(self, feature: int, rows: torch.Tensor) -> torch.Tensor:
        """Return one feature's float32 strength for each of `(rows, input_width)` values on its own device."""
        rows = rows.to(self._weight.dtype)
        with torch.no_grad():
            return torch.cat([self._encode(rows[block])[:, feature].float() for block in self._blocks(len(rows))])

    def decoder_step(self, feature: int) -> np.ndarray:
        """Return what one more unit of a feature's strength adds to the reconstruction."""
        if self.is_transcoder or not self.has_decoder:
            raise ActstoreError("Only an autoencoder that decodes to where it reads can have a feature clamped.")
        if not 0 <= feature < self.n_features:
            raise ActstoreError(f"There is no feature {feature}. This autoencoder has 0-{self.n_features - 1}.")
        strengths = self._weight.new_zeros((2, self.n_features))
        strengths[1, feature] = 1
        with torch.no_grad():
            without, with_feature = self._decode(strengths).float().cpu().numpy()
        return with_feature - without

    def reconstruct(self, rows: np.ndarray) -> np.ndarray:
        """Return its float32 prediction of `(rows, input_width)` values or, for a transcoder, of their targets."""
        with torch.no_grad():
            pieces = [self._reconstruct(self._as_input(rows[block])) for block in self._blocks(len(rows))]
        return torch.cat(pieces).float().cpu().numpy()

    @property
    def _weight(self) -> torch.Tensor:
        return next(self.module.parameters())

    def _as_input(self, rows: np.ndarray) -> torch.Tensor:
        return torch.tensor(rows).to(self._weight.device, self._weight.dtype)

    def _blocks(self, n_rows: int) -> list[slice]:
        return list(blocks(n_rows, min(_BLOCK_BYTES // (4 * self.n_features), _MOST_BLOCK_ROWS)))


class SaeLensAutoencoder(Autoencoder):
    """An `SAE` or `Transcoder` of SAELens."""

    library = "sae-lens"

    @classmethod
    def of(cls, module: Any, location: str | None) -> SaeLensAutoencoder:
        """Read its metadata. Refuse a kind whose features for a token depend on other tokens."""
        from sae_lens.load_model import resolve_model_alias

        architecture = module.cfg.architecture()
        if "batchtopk" in architecture:
            raise ActstoreError(
                f"While it trains, a {architecture} autoencoder's features depend on the batch. "
                "Save it with save_inference_model, and give that folder."
            )
        if architecture == "temporal":
            raise ActstoreError("A temporal autoencoder reads whole texts, and encode takes each token by itself.")
        metadata = module.cfg.metadata
        model_name = metadata.model_name
        aliases = [model_name, resolve_model_alias(model_name)] if model_name else []
        training = Training(
            hook_name=metadata.hook_name,
            target_hook_name=metadata.hook_name_out,
            head=metadata.hook_head_index,
            model_names=tuple(filter(None, aliases)),
            has_bos=metadata.prepend_bos,
            context_tokens=metadata.context_size,
            is_centred=bool((metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")),
            lacks_scaling=module.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"),
        )
        return cls(module, location, training)

    @property
    def input_width(self) -> int:
        return int(self.module.cfg.d_in)

    @property
    def n_features(self) -> int:
        return int(self.module.cfg.d_sae)

    @property
    def is_transcoder(self) -> bool:
        return "transcoder" in self.module.cfg.architecture()

    def save(self, folder: Path) -> None:
        getattr(self.module, "save_inference_model", self.module.save_model)(folder)

    def _settings(self) -> dict[str, Any]:
        settings = self.module.cfg.to_dict()
        return {name: value for name, value in settings.items() if name not in ("device", "metadata")}

    def _encode(self, rows: torch.Tensor) -> torch.Tensor:
        return self.module.encode(self._with_head_axis(rows)).to_dense()

    def _reconstruct(self, rows: torch.Tensor) -> torch.Tensor:
        rows = self._with_head_axis(rows)
        if self.is_transcoder:  # which may have a skip connection
            return self.module(rows).flatten(1)
        return self.module.decode(self.module.encode(rows)).flatten(1)

    def _decode(self, strengths: torch.Tensor) -> torch.Tensor:
        if self.module.cfg.normalize_activations != "none":
            raise ActstoreError("This autoencoder rescales its inputs, so a feature has no one direction in the model.")
        self._encode(strengths.new_zeros((1, self.input_width)))  # from which it learns the shape to give back
        return self.module.decode(strengths).flatten(1)

    def _with_head_axis(self, rows: torch.Tensor) -> torch.Tensor:
        """Give the rows an axis of one head if the autoencoder expects one, since it puts heads side by side again."""
        return rows[:, None] if self.module.hook_z_reshaping_mode and not self.is_transcoder else rows


class SparsifyAutoencoder(Autoencoder):
    """A `SparseCoder` of sparsify."""

    library = "sparsify"

    @property
    def input_width(self) -> int:
        return int(self.module.d_in)

    @property
    def n_features(self) -> int:
        return int(self.module.num_latents)

    @property
    def is_transcoder(self) -> bool:
        return bool(self.module.cfg.transcode)

    def save(self, folder: Path) -> None:
        self.module.save_to_disk(folder)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self.module.cfg, name) for name in ("activation", "k", "transcode")}

    def _encode(self, rows: torch.Tensor) -> torch.Tensor:
        strengths, columns, _ = self.module.encode(rows)
        return strengths.new_zeros((len(rows), self.n_features)).scatter_(1, columns, strengths)

    def _decode(self, strengths: torch.Tensor) -> torch.Tensor:
        # Where Triton is installed, the library's own decoder runs only on a GPU.
        return strengths @ self.module.W_dec + self.module.b_dec

    def _reconstruct(self, rows: torch.Tensor) -> torch.Tensor:
        module = self.module
        predicted = self._decode(self._encode(rows))
        return predicted if module.W_skip is None else predicted + rows @ module.W_skip.mT
