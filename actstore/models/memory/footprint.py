"""Describes the memory that a checkpoint needs, as plain data from which `capacity.py` plans a run."""

from dataclasses import dataclass

from actstore.compute.hardware import FAST_BFLOAT16, Hardware
from actstore.compute.nvidia import Capability

VALUE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_BITS_FOR_SCALES = 0.5  # for each quantised weight
# The first GPUs on which transformers keeps these weights quantised.
_FIRST_GPU_FOR = {"mxfp4": (7, 5), "fp8": (8, 9)}
# Bytes for each head and pair of tokens at the peak of attention, as PyTorch's profiler shows them.
_EAGER_BYTES = {2: 10, 4: 8}  # by the size of a value; the softmax is always in float32
_MATH_KERNEL_BYTES = 9
_COPIES_WITH_SINKS = 3  # GPT-OSS takes its softmax in the compute type, but copies the scores to add its sinks
_BOOLEAN_MASK_BYTES = 2  # for each pair of tokens, beside the mask that is added to the scores


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint's weights are quantised."""

    method: str
    bits: float
    n_weights: int  # how many are quantised; the others are saved as they are
    missing_package: str | None = None  # without which transformers dequantises them

    def why_dequantised(self, hardware: Hardware) -> str | None:
        """Return the reason that transformers will load these weights at full size, or None if it will not."""
        if self.method == "compressed-tensors":
            return "transformers runs this format at full size"
        if self.method == "fp8" and hardware.gpu is None:
            return "FP8 needs a GPU"
        first_gpu = _FIRST_GPU_FOR.get(self.method)
        if first_gpu and hardware.gpu is not None and hardware.capability < first_gpu:
            return f"{self.method} needs a GPU of compute capability {first_gpu[0]}.{first_gpu[1]}"
        if self.missing_package:
            return f"the package {self.missing_package} is not installed"
        return None


@dataclass(frozen=True)
class Attention:
    """What decides whether attention takes memory by the square of a text's length."""

    heads: int = 0
    is_eager: bool = False
    has_sinks: bool = False  # learned attention sinks, as in GPT-OSS
    has_sliding_window: bool = False
    needs_flash: bool = False  # without flash attention, PyTorch's only kernel for its grouped queries is the plain one

    def bytes_per_token_pair(self, dtype: str, hardware: Hardware) -> int:
        """Return the bytes that one layer holds for each pair of tokens in a row."""
        value_bytes = VALUE_BYTES[dtype]
        mask_bytes = _BOOLEAN_MASK_BYTES + value_bytes
        if self.is_eager and self.has_sinks:
            return self.heads * _COPIES_WITH_SINKS * value_bytes + mask_bytes
        if self.is_eager:
            return self.heads * _EAGER_BYTES.get(value_bytes, 2 * value_bytes) + mask_bytes
        if self.needs_flash and hardware.gpu is not None and not has_flash_attention(dtype, hardware.capability):
            return self.heads * _MATH_KERNEL_BYTES + mask_bytes
        return mask_bytes if self.has_sliding_window else 0


@dataclass(frozen=True)
class Footprint:
    """A checkpoint's numbers of weights, their type, and its kind of attention."""

    loaded: int  # the number of weights that are loaded
    saved: int  # the number in the checkpoint, which may have a head that is not loaded
    largest_module: int  # the number in the largest block or embedding table; offloading brings in one at a time
    saved_dtype: str
    quantisation: Quantisation | None = None
    attention: Attention = Attention()
    overflows_float16: bool = False

    def bytes_in(self, dtype: str) -> int:
        """Return the size of the loaded weights, with any quantised ones left as they are."""
        if self.quantisation is None:
            return self.loaded * VALUE_BYTES[dtype]
        quantised = self.quantisation.n_weights
        quantised_bytes = int(quantised * (self.quantisation.bits + _BITS_FOR_SCALES) / 8)
        return quantised_bytes + (self.loaded - quantised) * VALUE_BYTES[dtype]

    @property
    def download_bytes(self) -> int:
        """Return the size of the checkpoint's files, including any head that is not loaded."""
        return self.bytes_in(self.saved_dtype) + (self.saved - self.loaded) * VALUE_BYTES[self.saved_dtype]


def has_flash_attention(dtype: str, capability: Capability) -> bool:
    """Tell whether PyTorch's flash attention runs on such a GPU. It came with the same GPUs as bfloat16."""
    return VALUE_BYTES[dtype] == 2 and capability >= FAST_BFLOAT16
