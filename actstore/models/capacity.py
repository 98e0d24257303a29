"""Chooses a compute type and a place for the weights that the machine can hold, before any is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from actstore.compute.hardware import Hardware
from actstore.compute.memory import OutOfMemoryError
from actstore.messages import format_bytes, notify
from actstore.models.settings import ModelSettings

VALUE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_USUAL_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_FEWEST_BATCH_TOKENS = 256
_BATCH_BYTES_PER_VALUE = 64  # a block's temporaries, per token and unit of width
_HOST_SHARE, _GPU_SHARE = 0.95, 0.92  # of what is free; the rest is for libraries, CUDA's context and fragments
_OFFLOADED_SHARE = 0.5  # of a device's memory for weights; the rest is for activations and the layer being swapped in
_BATCH_SHARE = 0.4  # of the memory that weights leave; the rest is for rows on their way out


@dataclass(frozen=True)
class WeightCounts:
    loaded: int
    saved: int  # the checkpoint may have a head that is not loaded
    embeddings: int
    largest_module: int  # offloading brings in one at a time
    saved_dtype: str
    quantised_bits: float | None = None  # for all but the embeddings

    def bytes_in(self, dtype: str) -> int:
        if self.quantised_bits is None:
            return self.loaded * VALUE_BYTES[dtype]
        packed = (self.loaded - self.embeddings) * (self.quantised_bits + 0.5) / 8  # with their scales
        return int(packed) + self.embeddings * VALUE_BYTES[dtype]

    @property
    def download_bytes(self) -> int:
        return self.bytes_in(self.saved_dtype) + (self.saved - self.loaded) * VALUE_BYTES[self.saved_dtype]


@dataclass(frozen=True)
class Demand:
    """What a run needs beside the weights."""

    width: int
    longest_window: int
    least_held_bytes: Callable[[str], int]  # of gathered rows, for a compute type

    def batch_bytes(self, batch_tokens: int) -> int:
        return max(batch_tokens, self.longest_window) * self.width * _BATCH_BYTES_PER_VALUE

    def least_bytes(self, dtype: str) -> int:
        return self.batch_bytes(_FEWEST_BATCH_TOKENS) + self.least_held_bytes(dtype)


@dataclass(frozen=True)
class MemoryPlan:
    compute_dtype: str
    gpu: int | None
    weight_bytes: int  # on the device, or on all the GPUs that share them
    device_room: int  # what the weights leave
    host_room: int
    weight_limits: dict[int | str, int] = field(default_factory=dict)  # for accelerate, by GPU and `cpu`
    pools_gpus: bool = False  # so it runs in this process, and not in a worker per GPU
    choice: str = ""  # what was chosen and why, where that is not the usual
    refusal: str | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def room_for_rows(self) -> int:
        return int(min(self.device_room * (1 - _BATCH_SHARE), self.host_room))

    def announce(self, label: str, *, dry_run: bool = False) -> None:
        """Say what was chosen, or refuse. A dry run may be for another machine, so it only says that too."""
        if self.refusal and not dry_run:
            raise OutOfMemoryError(f"{label} does not fit: {self.refusal}")
        if self.refusal:
            notify(f"{label} does not fit on this machine: {self.refusal}")
        elif self.choice:
            notify(f"{label}: {self.choice}")

    def batch_tokens(self, demand: Demand, held_bytes_per_token: float) -> int:
        tokens = _USUAL_BATCH_TOKENS["cpu" if self.gpu is None else "cuda"]
        bytes_per_token = demand.width * _BATCH_BYTES_PER_VALUE + held_bytes_per_token
        while tokens > _FEWEST_BATCH_TOKENS and tokens * bytes_per_token > _BATCH_SHARE * self.device_room:
            tokens //= 2
        return tokens


def plan_memory(
    weights: WeightCounts, demand: Demand, hardware: Hardware, settings: ModelSettings, compute_dtype: str | None
) -> MemoryPlan:
    """The first that fits of: float32 on a CPU, the checkpoint's own type, several GPUs, and offloading.

    `compute_dtype` is one that was asked for, or that stored rows were computed in.
    """
    planner = _Planner(weights, demand, hardware, settings)
    dtypes = [compute_dtype] if compute_dtype else planner.automatic_dtypes()
    if settings.max_memory_bytes:
        return planner.offloaded(dtypes[0], settings.max_memory_bytes)
    for dtype in dtypes:
        if planner.needed(dtype) <= planner.device_bytes:
            return planner.whole(dtype, dtypes[0])
    return planner.pooled(dtypes[-1]) or planner.offloaded(dtypes[-1], None)


class _Planner:
    def __init__(self, weights: WeightCounts, demand: Demand, hardware: Hardware, settings: ModelSettings) -> None:
        self._weights, self._demand, self._hardware, self._settings = weights, demand, hardware, settings
        self._on_cpu = hardware.gpu is None
        self._host_bytes = int(hardware.host_bytes * _HOST_SHARE)
        self.device_bytes = self._host_bytes if self._on_cpu else int(hardware.gpu_bytes * _GPU_SHARE)

    def automatic_dtypes(self) -> list[str]:
        saved = self._weights.saved_dtype if VALUE_BYTES.get(self._weights.saved_dtype) == 2 else "float32"
        return ["float32", saved] if self._on_cpu else [saved]

    def needed(self, dtype: str) -> int:
        return self._weights.bytes_in(dtype) + self._demand.least_bytes(dtype)

    def whole(self, dtype: str, preferred: str) -> MemoryPlan:
        choice = ""
        if dtype != preferred:
            choice = f"{self._shortfall(preferred)}, so it computes in the checkpoint's own {dtype}."
        elif not self._on_cpu and (dtype, self._settings.compute_dtype) == ("float32", "auto"):
            choice = "it computes in float32. --compute-dtype bfloat16 is several times faster, and less exact."
        return self._plan(dtype, self._weights.bytes_in(dtype), self.device_bytes, choice=choice)

    def pooled(self, dtype: str) -> MemoryPlan | None:
        usable = {gpu: int(free * _GPU_SHARE) for gpu, free in self._hardware.poolable_gpus.items()}
        limits = {gpu: size - self._demand.least_bytes(dtype) for gpu, size in usable.items()}
        limits = {gpu: limit for gpu, limit in limits.items() if limit > self._module_bytes(dtype)}
        weight_bytes = self._weights.bytes_in(dtype)
        if len(limits) < 2 or self._settings.random_init:
            return None
        # Whole modules are placed, which can leave nearly one's worth free on each.
        fits = weight_bytes + len(limits) * self._module_bytes(dtype) <= sum(limits.values())
        if not fits:
            limits = {gpu: min(limit, int(usable[gpu] * (1 + _OFFLOADED_SHARE) / 2)) for gpu, limit in limits.items()}
        on_gpus = min(weight_bytes, sum(limits.values()))
        return MemoryPlan(
            compute_dtype=dtype,
            gpu=min(limits),
            weight_bytes=on_gpus,
            device_room=(sum(usable[gpu] for gpu in limits) - on_gpus) // len(limits),
            host_room=int(self._host_bytes * _OFFLOADED_SHARE),
            weight_limits=dict([*limits.items(), ("cpu", int(self._host_bytes * _OFFLOADED_SHARE))]),
            pools_gpus=True,
            choice=f"{self._shortfall(dtype)}, so its layers are shared over GPUs {', '.join(map(str, limits))}"
            + ("." if fits else ", and the rest are offloaded."),
        )

    def offloaded(self, dtype: str, max_memory: int | None) -> MemoryPlan:
        budget = min(max_memory or self.device_bytes, self.device_bytes)
        spare = self.device_bytes - self._demand.least_bytes(dtype) - 2 * self._module_bytes(dtype)
        kept = min(int(budget * _OFFLOADED_SHARE), spare)
        if kept < 0 or self._settings.random_init:
            return self._plan(dtype, self._weights.bytes_in(dtype), self.device_bytes, refusal=self._refusal(dtype))
        limits: dict[int | str, int] = {"cpu": kept}
        if self._hardware.gpu is not None:
            limits = {self._hardware.gpu: kept, "cpu": int(self._host_bytes * _OFFLOADED_SHARE)}
        plan = self._plan(dtype, min(kept, self._weights.bytes_in(dtype)), budget)
        choice = f"{self._shortfall(dtype)}, so all but {format_bytes(kept)} of its weights are offloaded: slower."
        if self._sixteen_bits_would_fit(dtype):
            choice += " --compute-dtype bfloat16 would fit."
        return replace(
            plan,
            weight_limits=limits,
            host_room=plan.host_room if self._on_cpu else self._host_bytes - limits["cpu"],
            choice="" if max_memory else choice,
        )

    def _plan(
        self, dtype: str, weight_bytes: int, budget: int, choice: str = "", refusal: str | None = None
    ) -> MemoryPlan:
        room = max(budget - weight_bytes, 0)
        host_room = room if self._on_cpu else self._host_bytes
        return MemoryPlan(dtype, self._hardware.gpu, weight_bytes, room, host_room, choice=choice, refusal=refusal)

    def _module_bytes(self, dtype: str) -> int:
        return self._weights.largest_module * VALUE_BYTES[dtype]

    def _sixteen_bits_would_fit(self, dtype: str) -> bool:
        return dtype == "float32" and self.needed("bfloat16") <= self.device_bytes

    def _shortfall(self, dtype: str) -> str:
        place = "memory" if self._on_cpu else "GPU memory"
        each = " for each worker" if self._hardware.n_workers else ""
        needed, free = format_bytes(self.needed(dtype)), format_bytes(self.device_bytes)
        return f"in {dtype} it needs {needed} of {place}, and there is {free}{each}"

    def _refusal(self, dtype: str) -> str:
        demand, settings = self._demand, self._settings
        resident = self._weights.bytes_in(dtype) if settings.random_init else 2 * self._module_bytes(dtype)
        room = self.device_bytes - resident
        flags = []
        if self._sixteen_bits_would_fit(dtype):
            flags.append("--compute-dtype bfloat16")
        length = (room - demand.least_held_bytes(dtype)) // (demand.width * _BATCH_BYTES_PER_VALUE)
        if _FEWEST_BATCH_TOKENS <= length < demand.longest_window:
            flags.append(f"--max-length {1 << (length.bit_length() - 1)}")
        if room > demand.batch_bytes(_FEWEST_BATCH_TOKENS):
            flags.append("fewer --layers, or a smaller --partition-rows")
        if self._hardware.n_workers > 1 and self._on_cpu:
            flags.append("fewer --workers")
        if not self._on_cpu and resident + demand.least_bytes(dtype) <= self._host_bytes:
            flags.append("--gpus none")
        least = format_bytes(resident + demand.least_bytes(dtype))
        if settings.random_init:
            cause = f"{self._shortfall(dtype)}. Untrained weights cannot be offloaded"
        else:
            cause = f"{self._shortfall(dtype)}. With its weights offloaded it would still need {least}"
        return f"{cause}. " + (f"It would fit with {'; or '.join(flags)}." if flags else "Ask for more memory.")
