"""Chooses a compute type and a place for the weights that the machine can hold, before any is loaded.

`plan_memory` is a plain function of a described checkpoint, run and machine, so it can be tried on any of them.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from actstore.compute.hardware import FAST_BFLOAT16, Hardware
from actstore.compute.memory import OutOfMemoryError
from actstore.messages import format_bytes, notify
from actstore.models.memory.footprint import VALUE_BYTES, Footprint
from actstore.models.settings import ModelSettings
from actstore.models.text.batching import PACK_WIDTH

_USUAL_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_FEWEST_BATCH_TOKENS = 256
_BATCH_BYTES_PER_VALUE = 64  # a block's temporaries, per token and unit of width
_HOST_SHARE, _GPU_SHARE = 0.95, 0.92  # of what is free; the rest is for libraries, CUDA's context and fragments
_OFFLOADED_SHARE = 0.5  # of a device's memory for weights; the rest is for activations and the layer being swapped in
_BATCH_SHARE = 0.4  # of the memory that weights leave; the rest is for rows on their way out


@dataclass(frozen=True)
class Workload:
    """What a run needs beside the weights."""

    width: int
    longest_window: int
    min_buffer_bytes: Callable[[str], int] = lambda _: 0  # of gathered rows, for a compute type
    # What a refusal may advise. Only a new extraction can cut texts into other windows, and choose its partitions.
    is_new_extraction: bool = False
    may_change_dtype: bool = True

    def advice_for_length(self, length: int) -> str:
        return f"--max-length {length}" if self.is_new_extraction else f"texts of at most {length} tokens"

    def batch_bytes(self, batch_tokens: int, bytes_per_token_pair: int) -> int:
        """Return the memory for one forward pass. A text that is longer than a batch is run alone."""
        row_length = self.longest_window
        if row_length > PACK_WIDTH:
            row_length = max(row_length, self.width // 2)  # the widest row that texts are packed into
        tokens = max(batch_tokens, self.longest_window)
        row_length = min(max(row_length, PACK_WIDTH), tokens)
        return tokens * (self.width * _BATCH_BYTES_PER_VALUE + row_length * bytes_per_token_pair)


@dataclass(frozen=True)
class MemoryPlan:
    """Where a model goes, in which type, and how much memory that leaves."""

    compute_dtype: str
    gpu: int | None
    weight_bytes: int  # on the device, or on all the GPUs that share them
    device_room: int  # what the weights leave
    host_room: int
    bytes_per_token_pair: int = 0  # that attention takes
    weight_limits: dict[int | str, int] = field(default_factory=dict)  # for accelerate, by GPU and `cpu`
    # For a model that needs several GPUs, those of each copy. A lone copy runs in this process.
    gpu_groups: tuple[tuple[int, ...], ...] = ()
    dequantises: bool = False
    choice: str = ""  # what was chosen and why, where that is not the usual
    refusal: str | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def announce(self, label: str, *, dry_run: bool = False) -> None:
        """Say what was chosen, or refuse. A dry run may be for another machine, so it only says that too."""
        if self.refusal and not dry_run:
            raise OutOfMemoryError(f"{label} does not fit. {self.refusal}")
        if self.refusal:
            notify(f"{label} does not fit on this machine. {self.refusal}")
        elif self.choice:
            notify(f"{label}: {self.choice}")

    def batch_bytes(self, workload: Workload, batch_tokens: int) -> int:
        return workload.batch_bytes(batch_tokens, self.bytes_per_token_pair)

    def device_room_for_rows(self, workload: Workload) -> int:
        """Return the bytes of gathered rows that fit on the device beside the weights and a batch."""
        for_batch = max(_BATCH_SHARE * self.device_room, self.batch_bytes(workload, _FEWEST_BATCH_TOKENS))
        n_devices = len(self.gpu_groups[0]) if self.gpu_groups else 1  # each holds the rows of its own layers
        return int(self.device_room - for_batch) * n_devices

    def host_room_for_rows(self, workload: Workload) -> int:
        return self.device_room_for_rows(workload) if self.gpu is None else self.host_room

    def batch_tokens(self, workload: Workload, buffer_bytes_per_token: float) -> int:
        """Return the usual batch size for the device, halved until it fits."""
        tokens = _USUAL_BATCH_TOKENS["cpu" if self.gpu is None else "cuda"]
        while tokens > _FEWEST_BATCH_TOKENS:
            of_batch = replace(workload, longest_window=min(workload.longest_window, tokens))
            if self.batch_bytes(of_batch, tokens) + tokens * buffer_bytes_per_token <= _BATCH_SHARE * self.device_room:
                break
            tokens //= 2
        return tokens


def plan_memory(
    footprint: Footprint, workload: Workload, hardware: Hardware, settings: ModelSettings, compute_dtype: str | None
) -> MemoryPlan:
    """Return the first plan that fits of: one device, several GPUs, and offloading. If none does, it is a refusal.

    `compute_dtype` is one that was asked for, or that stored rows were computed in.
    """
    planner = _Planner(footprint, workload, hardware, settings, compute_dtype)
    plan = planner.first_that_fits()
    if plan.refusal:
        flags = [flag for flag, other in planner.alternatives() if not other.first_that_fits().refusal]
        advice = f"It would fit with {'; or '.join(_shortest_list(flags))}." if flags else "Ask for more memory."
        return replace(plan, refusal=f"{plan.refusal} {advice}")
    remarks = [*planner.remarks_on(plan), plan.choice]
    if plan.weight_bytes < planner.weight_bytes(plan.compute_dtype) and not settings.max_memory:
        flags = [flag for flag, other in planner.alternatives() if other.keeps_weights_on(plan.device)]
        remarks += [f"It would need no offloading with {'; or '.join(_shortest_list(flags))}."] if flags else []
    return replace(plan, choice=" ".join(filter(None, remarks)))


def refusing_too_long_text(plan: MemoryPlan, workload: Workload) -> MemoryPlan:
    """Refuse the plan for a model that is already loaded if attention over the longest text cannot fit beside it."""
    attention_bytes = workload.longest_window**2 * plan.bytes_per_token_pair
    if attention_bytes <= plan.device_room:
        return plan
    fitting = (
        n for n in _shorter_lengths(workload) if plan.batch_bytes(Workload(workload.width, n), n) <= plan.device_room
    )
    length = next(fitting, None)
    advice = f"It would fit with {workload.advice_for_length(length)}." if length else "Ask for more memory."
    needed, free = format_bytes(attention_bytes), format_bytes(plan.device_room)
    cause = f"Attention over a text of {workload.longest_window:,} tokens needs {needed}, and there is {free}."
    return replace(plan, refusal=f"{cause} {advice}")


def _shorter_lengths(workload: Workload) -> Iterator[int]:
    """Yield the powers of two below the longest window's length, from the largest."""
    length = 1 << (max(workload.longest_window - 1, 1).bit_length() - 1)
    while length >= _FEWEST_BATCH_TOKENS:
        yield length
        length //= 2


def _shortest_list(flags: list[str]) -> list[str]:
    """Keep only the first value that works of each flag."""
    first_of_each: dict[str, str] = {}
    for flag in flags:
        first_of_each.setdefault(re.sub("[0-9]+", "", flag), flag)
    return list(first_of_each.values())


@dataclass(frozen=True)
class _Planner:
    footprint: Footprint
    workload: Workload
    hardware: Hardware
    settings: ModelSettings
    compute_dtype: str | None

    def first_that_fits(self) -> MemoryPlan:
        dtypes = [self.compute_dtype] if self.compute_dtype else self._automatic_dtypes()
        if self.settings.max_memory_bytes:
            return self._checked(self._offloaded(dtypes[0], self.settings.max_memory_bytes))
        for dtype in dtypes:
            if self._needed(dtype) <= self._device_bytes:
                return self._checked(self._whole(dtype, dtypes[0]))
        return self._checked(self._over_several_gpus(dtypes[-1]) or self._offloaded(dtypes[-1], None))

    def keeps_weights_on(self, device: str) -> bool:
        plan = self.first_that_fits()
        return not plan.refusal and plan.device == device and plan.weight_bytes == self.weight_bytes(plan.compute_dtype)

    def alternatives(self) -> Iterator[tuple[str, "_Planner"]]:
        """Yield each flag that might help, with the planner for the same command with that flag."""
        workload, hardware = self.workload, self.hardware
        if workload.may_change_dtype and self.first_that_fits().compute_dtype == "float32":
            yield "--compute-dtype bfloat16", replace(self, compute_dtype="bfloat16")
        for length in _shorter_lengths(workload):
            yield workload.advice_for_length(length), replace(self, workload=replace(workload, longest_window=length))
        if workload.is_new_extraction:
            without_rows = replace(self, workload=Workload(workload.width, workload.longest_window))
            yield "fewer --layers, or a smaller --partition-rows", without_rows
        whole_host = hardware.host_bytes * max(hardware.n_workers, 1)
        if self.settings.workers and hardware.n_workers > 1:
            gpu_bytes = hardware.gpu_bytes * hardware.workers_per_gpu
            alone = replace(hardware, host_bytes=whole_host, gpu_bytes=gpu_bytes, n_workers=1, workers_per_gpu=1)
            yield "--workers 1", replace(self, hardware=alone)
        if self.settings.max_memory:
            yield "no --max-memory", replace(self, settings=replace(self.settings, max_memory=None))
        if not self._on_cpu:
            keeps_workers = self.settings.workers or self.settings.scheduler is not None
            host_bytes = hardware.host_bytes if keeps_workers else whole_host
            yield "--gpus none", replace(self, hardware=Hardware(host_bytes))

    def remarks_on(self, plan: MemoryPlan) -> Iterator[str]:
        """Yield a sentence for each way in which the plan's type is not what a user would expect."""
        dtype, quantisation = plan.compute_dtype, self.footprint.quantisation
        if plan.dequantises and quantisation:
            size = format_bytes(self.weight_bytes(dtype))
            cause = quantisation.why_dequantised(self.hardware)
            yield f"Its {quantisation.method} weights are dequantised to {size} of {dtype}, since {cause}."
        if self._on_cpu:
            return
        if self._lacks_bfloat16 and dtype == "bfloat16":
            yield "This GPU has no bfloat16 instructions, so it is slow in bfloat16."
        elif self._lacks_bfloat16 and self.footprint.saved_dtype == "bfloat16" and not self.compute_dtype:
            yield f"This GPU has no bfloat16 instructions, so it computes in {dtype}."
        elif dtype == "float32" and self.settings.compute_dtype == "auto":
            faster = "float16" if self._lacks_bfloat16 else "bfloat16"
            yield f"It computes in float32. --compute-dtype {faster} is several times faster, and less exact."

    def weight_bytes(self, dtype: str) -> int:
        return self.footprint.bytes_in(dtype) if self._stays_quantised else self.footprint.loaded * VALUE_BYTES[dtype]

    def _automatic_dtypes(self) -> list[str]:
        """Return the compute types to try, from the best."""
        saved = self.footprint.saved_dtype if VALUE_BYTES.get(self.footprint.saved_dtype) == 2 else "float32"
        quantisation = self.footprint.quantisation
        if quantisation and quantisation.method == "mxfp4" and self._stays_quantised:
            return ["bfloat16"]  # its kernels take no other
        if self._on_cpu:
            return ["float32", saved]
        if saved == "bfloat16" and self._lacks_bfloat16:
            return ["float32", "bfloat16"] if self.footprint.overflows_float16 else ["float16"]
        return [saved]

    def _whole(self, dtype: str, preferred: str) -> MemoryPlan:
        plan = self._on_one_device(dtype, self.weight_bytes(dtype), self._device_bytes)
        if dtype == preferred:
            return plan
        return replace(plan, choice=f"{self._shortfall(preferred)}, so it computes in the checkpoint's own {dtype}.")

    def _over_several_gpus(self, dtype: str) -> MemoryPlan | None:
        """Split the layers over the fewest GPUs that hold them. A GPU waits for the others, so more are no faster."""
        usable = {gpu: int(free * _GPU_SHARE) for gpu, free in self.hardware.poolable_gpus.items()}
        for_weights = {gpu: size - self._batch_bytes(dtype) for gpu, size in usable.items()}
        for_weights = {gpu: size for gpu, size in for_weights.items() if size > self._module_bytes(dtype)}
        if len(for_weights) < 2 or self.settings.random_init:
            return None
        groups = self._groups_that_hold_model(dtype, for_weights)
        if groups:
            copies = groups if self.hardware.n_workers else groups[:1]
            return self._on_groups(dtype, copies, usable, for_weights, offloads=False)
        if not self._can_offload:
            return None
        # Each GPU leaves room for the layers that are swapped in.
        kept = {gpu: min(size, int(usable[gpu] * (1 + _OFFLOADED_SHARE) / 2)) for gpu, size in for_weights.items()}
        return self._on_groups(dtype, [list(kept)], usable, kept, offloads=True)

    def _groups_that_hold_model(self, dtype: str, for_weights: dict[int, int]) -> list[list[int]]:
        """Cut the GPUs, from the roomiest, into the smallest groups that each have room for all the weights."""

        def holds_model(group: list[int]) -> bool:
            # Whole modules are placed, which can leave nearly one's worth free on each.
            needed = self.weight_bytes(dtype) + len(group) * self._module_bytes(dtype)
            return needed <= sum(for_weights[gpu] for gpu in group)

        gpus = sorted(for_weights, key=lambda gpu: -for_weights[gpu])
        for size in range(2, len(gpus) + 1):
            groups = [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)]
            if holds_model(groups[0]):
                return [group for group in groups if holds_model(group)]
        return []

    def _on_groups(
        self, dtype: str, groups: list[list[int]], usable: dict[int, int], for_weights: dict[int, int], offloads: bool
    ) -> MemoryPlan:
        """Plan a copy of the model on each group. All follow the plan of the last group, which has the least room."""
        gpus = sorted(groups[-1])
        if len(groups) > 1:
            # A worker numbers its own GPUs from 0.
            limits = dict(enumerate(for_weights[gpu] for gpu in groups[-1]))
            choice = f"{len(groups)} copies run, each with its layers shared over {len(gpus)} GPUs"
        else:
            limits = {gpu: for_weights[gpu] for gpu in gpus}
            choice = f"its layers are shared over GPUs {', '.join(map(str, gpus))}"
        if offloads:
            choice += ", and any that do not fit there are offloaded"
        on_gpus = min(self.weight_bytes(dtype), sum(limits.values()))
        host_bytes = self._host_bytes * max(self.hardware.n_workers, 1) // len(groups)
        on_host = int(host_bytes * _OFFLOADED_SHARE)
        return replace(
            self._on_one_device(dtype, on_gpus, 0),
            gpu=min(limits),
            device_room=(sum(usable[gpu] for gpu in gpus) - on_gpus) // len(gpus),
            host_room=host_bytes - on_host if offloads else host_bytes,
            weight_limits=dict([*limits.items(), ("cpu", on_host)]),
            gpu_groups=tuple(map(tuple, groups)),
            choice=f"{self._shortfall(dtype)}, so {choice}.",
        )

    def _offloaded(self, dtype: str, max_memory: int | None) -> MemoryPlan:
        budget = min(max_memory or self._device_bytes, self._device_bytes)
        least = self._least_beside_weights(dtype) + 2 * self._module_bytes(dtype)
        kept = min(int(budget * _OFFLOADED_SHARE), self._device_bytes - least)
        if not self._can_offload and (kept < self.weight_bytes(dtype) or self.settings.random_init):
            kind = "Untrained" if self.settings.random_init else "Quantised"
            cause = "Its weights do not fit within --max-memory" if max_memory else self._shortfall(dtype)
            return self._refused(dtype, f"{cause}. {kind} weights cannot be offloaded.")
        if kept < 0:
            cause = f"With its weights offloaded it would still need {format_bytes(least)}."
            return self._refused(dtype, f"{self._shortfall(dtype)}. {cause}")
        plan = self._on_one_device(dtype, min(kept, self.weight_bytes(dtype)), budget)
        if self.hardware.gpu is None:
            plan = replace(plan, weight_limits={"cpu": kept})
        else:
            on_host = int(self._host_bytes * _OFFLOADED_SHARE)
            limits: dict[int | str, int] = {self.hardware.gpu: kept, "cpu": on_host}
            plan = replace(plan, weight_limits=limits, host_room=self._host_bytes - on_host)
        if max_memory and least > max_memory:
            return replace(plan, choice=f"Warning: it needs {format_bytes(least)}, which is over --max-memory.")
        if max_memory:
            return plan
        choice = f"{self._shortfall(dtype)}, so all but {format_bytes(kept)} of its weights are offloaded: slower."
        return replace(plan, choice=choice)

    def _checked(self, plan: MemoryPlan) -> MemoryPlan:
        """Refuse a plan for a GPU if the rows fit neither there nor on the host."""
        rows_bytes = self.workload.min_buffer_bytes(plan.compute_dtype)
        room = max(plan.host_room, plan.device_room_for_rows(self.workload))
        if self._on_cpu or plan.refusal or rows_bytes <= room:
            return plan
        cause = f"Its rows need {format_bytes(rows_bytes)} of memory, and there is {format_bytes(room)}."
        return replace(plan, refusal=cause)

    def _refused(self, dtype: str, cause: str) -> MemoryPlan:
        return replace(self._on_one_device(dtype, self.weight_bytes(dtype), self._device_bytes), refusal=cause)

    def _on_one_device(self, dtype: str, weight_bytes: int, budget: int) -> MemoryPlan:
        room = max(budget - weight_bytes, 0)
        is_quantised = self.footprint.quantisation is not None and not self.settings.random_init
        return MemoryPlan(
            compute_dtype=dtype,
            gpu=self.hardware.gpu,
            weight_bytes=weight_bytes,
            device_room=room,
            host_room=room if self._on_cpu else self._host_bytes,
            bytes_per_token_pair=self._bytes_per_token_pair(dtype),
            dequantises=is_quantised and not self._stays_quantised,
        )

    def _shortfall(self, dtype: str) -> str:
        place = "memory" if self._on_cpu else "GPU memory"
        text = f"In {dtype} it needs {format_bytes(self._needed(dtype))} of {place}"
        if self._batch_bytes(dtype) > self._needed(dtype) / 4:
            for_text = format_bytes(self._batch_bytes(dtype))
            text += f", {for_text} of it for a text of {self.workload.longest_window:,} tokens"
        each = " for each worker" if self.hardware.n_workers else ""
        return f"{text}, and there is {format_bytes(self._device_bytes)}{each}"

    def _needed(self, dtype: str) -> int:
        return self.weight_bytes(dtype) + self._least_beside_weights(dtype)

    def _least_beside_weights(self, dtype: str) -> int:
        # Rows that a GPU has no room for are gathered on the host.
        rows_bytes = self.workload.min_buffer_bytes(dtype) if self._on_cpu else 0
        return self._batch_bytes(dtype) + rows_bytes

    def _batch_bytes(self, dtype: str) -> int:
        return self.workload.batch_bytes(_FEWEST_BATCH_TOKENS, self._bytes_per_token_pair(dtype))

    def _bytes_per_token_pair(self, dtype: str) -> int:
        return self.footprint.attention.bytes_per_token_pair(dtype, self.hardware)

    def _module_bytes(self, dtype: str) -> int:
        return self.footprint.largest_module * VALUE_BYTES[dtype]

    @property
    def _on_cpu(self) -> bool:
        return self.hardware.gpu is None

    @property
    def _lacks_bfloat16(self) -> bool:
        return self.hardware.capability < FAST_BFLOAT16

    @property
    def _host_bytes(self) -> int:
        return int(self.hardware.host_bytes * _HOST_SHARE)

    @property
    def _device_bytes(self) -> int:
        return self._host_bytes if self._on_cpu else int(self.hardware.gpu_bytes * _GPU_SHARE)

    @property
    def _stays_quantised(self) -> bool:
        quantisation = self.footprint.quantisation
        if quantisation is None or self.settings.random_init:
            return False
        return quantisation.why_dequantised(self.hardware) is None

    @property
    def _can_offload(self) -> bool:
        """Tell whether accelerate can move these weights. Most quantisers' kernels need theirs to stay put."""
        quantisation = self.footprint.quantisation
        if quantisation and self._stays_quantised:
            return quantisation.method == "fp8"
        return not self.settings.random_init
