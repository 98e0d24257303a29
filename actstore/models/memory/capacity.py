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
# The shares of free memory that a plan may use. The rest is for libraries, CUDA's context and fragmentation.
_HOST_SHARE = 0.95
_GPU_SHARE = 0.92
_OFFLOADED_SHARE = 0.5  # of a device's memory for weights; the rest is for activations and the layer being swapped in
_BATCH_SHARE = 0.4  # of the memory that weights leave; the rest is for rows on their way out


@dataclass(frozen=True)
class Workload:
    """Describes the work that a model will be given, as far as it needs memory beside the weights."""

    width: int  # the model's hidden size
    longest_window: int  # in tokens
    min_buffer_bytes: Callable[[str], int] = lambda _: 0  # the least memory for gathered rows, given a compute type
    # What a refusal may advise. Only a new extraction can cut texts into other windows, and choose its partitions.
    is_new_extraction: bool = False
    may_change_dtype: bool = True

    def advice_for_length(self, length: int) -> str:
        """Return the words that advise the user to keep texts within this many tokens."""
        return f"--max-length {length}" if self.is_new_extraction else f"texts of at most {length} tokens"

    def batch_bytes(self, batch_tokens: int, bytes_per_token_pair: int) -> int:
        """Return the memory for one forward pass. A text that is longer than a batch is run alone.

        Each token needs room for a block's temporaries, and for its attention to the rest of its row.
        """
        row_length = self.longest_window
        if row_length > PACK_WIDTH:
            row_length = max(row_length, self.width // 2)  # the widest row that texts are packed into
        tokens = max(batch_tokens, self.longest_window)
        row_length = min(max(row_length, PACK_WIDTH), tokens)
        return tokens * (self.width * _BATCH_BYTES_PER_VALUE + row_length * bytes_per_token_pair)


@dataclass(frozen=True)
class MemoryPlan:
    """Where a model goes, in which type, and how much memory that leaves. All sizes are in bytes."""

    compute_dtype: str
    gpu: int | None  # None for the CPU
    weight_bytes: int  # on the device, or on all the GPUs that share them
    device_room: int  # what the weights leave free on the device
    host_room: int  # what is left free in main memory
    bytes_per_token_pair: int = 0  # what attention takes for each pair of tokens in a row
    weight_limits: dict[int | str, int] = field(default_factory=dict)  # for accelerate, by GPU and `cpu`
    # For a model that needs several GPUs, those of each copy. A lone copy runs in this process.
    gpu_groups: tuple[tuple[int, ...], ...] = ()
    dequantises: bool = False
    choice: str = ""  # what was chosen and why, where that is not the usual
    refusal: str | None = None  # why the model does not fit, if it does not

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def announce(self, label: str, *, dry_run: bool = False) -> None:
        """Tell the user what was chosen for the model of this label, or raise an error if it does not fit.

        A dry run may be planning for another machine, so there a refusal is only a notice.
        """
        if self.refusal and not dry_run:
            raise OutOfMemoryError(f"{label} does not fit. {self.refusal}")
        if self.refusal:
            notify(f"{label} does not fit on this machine. {self.refusal}")
        elif self.choice:
            notify(f"{label}: {self.choice}")

    def batch_bytes(self, workload: Workload, batch_tokens: int) -> int:
        """Return the memory for one forward pass of this many tokens."""
        return workload.batch_bytes(batch_tokens, self.bytes_per_token_pair)

    def device_room_for_rows(self, workload: Workload) -> int:
        """Return the bytes of gathered rows that fit on the device beside the weights and a batch."""
        for_batch = max(_BATCH_SHARE * self.device_room, self.batch_bytes(workload, _FEWEST_BATCH_TOKENS))
        n_devices = len(self.gpu_groups[0]) if self.gpu_groups else 1  # each holds the rows of its own layers
        return int(self.device_room - for_batch) * n_devices

    def host_room_for_rows(self, workload: Workload) -> int:
        """Return the bytes of gathered rows that fit in main memory."""
        return self.device_room_for_rows(workload) if self.gpu is None else self.host_room

    def batch_tokens(self, workload: Workload, buffer_bytes_per_token: float) -> int:
        """Return the usual batch size for the device, halved until a batch and its gathered rows fit."""
        tokens = _USUAL_BATCH_TOKENS["cpu" if self.gpu is None else "cuda"]
        while tokens > _FEWEST_BATCH_TOKENS:
            capped = replace(workload, longest_window=min(workload.longest_window, tokens))
            if self.batch_bytes(capped, tokens) + tokens * buffer_bytes_per_token <= _BATCH_SHARE * self.device_room:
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
        advice = f"It would fit with {'; or '.join(_first_of_each_flag(flags))}." if flags else "Ask for more memory."
        return replace(plan, refusal=f"{plan.refusal} {advice}")
    remarks = [*planner.remarks_on(plan), plan.choice]
    is_offloaded = plan.weight_bytes < planner.weight_bytes(plan.compute_dtype)
    if is_offloaded and not settings.max_memory:
        flags = [flag for flag, other in planner.alternatives() if other.keeps_weights_on(plan.device)]
        if flags:
            remarks.append(f"It would need no offloading with {'; or '.join(_first_of_each_flag(flags))}.")
    return replace(plan, choice=" ".join(filter(None, remarks)))


def refuse_if_text_too_long(plan: MemoryPlan, workload: Workload) -> MemoryPlan:
    """Return the plan of an already loaded model, with a refusal if attention over the longest text cannot fit."""
    attention_bytes = workload.longest_window**2 * plan.bytes_per_token_pair
    if attention_bytes <= plan.device_room:
        return plan
    advice = "Ask for more memory."
    for length in _shorter_lengths(workload):
        if plan.batch_bytes(Workload(workload.width, length), length) <= plan.device_room:
            advice = f"It would fit with {workload.advice_for_length(length)}."
            break
    needed = format_bytes(attention_bytes)
    free = format_bytes(plan.device_room)
    cause = f"Attention over a text of {workload.longest_window:,} tokens needs {needed}, and there is {free}."
    return replace(plan, refusal=f"{cause} {advice}")


def _shorter_lengths(workload: Workload) -> Iterator[int]:
    """Yield the powers of two below the longest window's length, from the largest."""
    length = 1 << (max(workload.longest_window - 1, 1).bit_length() - 1)
    while length >= _FEWEST_BATCH_TOKENS:
        yield length
        length //= 2


def _first_of_each_flag(flags: list[str]) -> list[str]:
    """Keep only the first of any pieces of advice that differ just in their numbers."""
    first_of_each: dict[str, str] = {}
    for flag in flags:
        first_of_each.setdefault(re.sub("[0-9]+", "", flag), flag)
    return list(first_of_each.values())


@dataclass(frozen=True)
class _Planner:
    """Plans memory for one command. Changed copies of it find out which other flags would make a model fit."""

    footprint: Footprint
    workload: Workload
    hardware: Hardware
    settings: ModelSettings
    compute_dtype: str | None  # None leaves the choice to the planner

    def first_that_fits(self) -> MemoryPlan:
        """Try one device in each allowed type, then several GPUs, then offloading. `--max-memory` always offloads."""
        dtypes = [self.compute_dtype] if self.compute_dtype else self._automatic_dtypes()
        if self.settings.max_memory_bytes:
            return self._refuse_if_rows_do_not_fit(self._offloaded(dtypes[0], self.settings.max_memory_bytes))
        for dtype in dtypes:
            if self._needed_bytes(dtype) <= self._device_bytes:
                return self._refuse_if_rows_do_not_fit(self._without_offloading(dtype, dtypes[0]))
        plan = self._over_several_gpus(dtypes[-1])
        if plan is None:
            plan = self._offloaded(dtypes[-1], None)
        return self._refuse_if_rows_do_not_fit(plan)

    def keeps_weights_on(self, device: str) -> bool:
        """Tell whether this planner's plan fits on the device with no weight offloaded."""
        plan = self.first_that_fits()
        return not plan.refusal and plan.device == device and plan.weight_bytes == self.weight_bytes(plan.compute_dtype)

    def alternatives(self) -> Iterator[tuple[str, "_Planner"]]:
        """Yield each flag that might help, with the planner for the same command with that flag."""
        workload = self.workload
        hardware = self.hardware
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
        dtype = plan.compute_dtype
        quantisation = self.footprint.quantisation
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
        """Return the size of all the weights once they are loaded to compute in this type."""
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

    def _without_offloading(self, dtype: str, preferred: str) -> MemoryPlan:
        """Plan to keep all weights on one device, with a remark if `dtype` is not the preferred type."""
        plan = self._on_one_device(dtype, self.weight_bytes(dtype), self._device_bytes)
        if dtype == preferred:
            return plan
        return replace(
            plan, choice=f"{self._describe_shortfall(preferred)}, so it computes in the checkpoint's own {dtype}."
        )

    def _over_several_gpus(self, dtype: str) -> MemoryPlan | None:
        """Plan to split the layers over the fewest GPUs that hold them, since more would only wait for each other.

        If all the GPUs together are too small, the rest is offloaded. Return None if several GPUs cannot be used.
        """
        usable = {gpu: int(free * _GPU_SHARE) for gpu, free in self.hardware.poolable_gpus.items()}
        weight_room = {gpu: size - self._batch_bytes(dtype) for gpu, size in usable.items()}
        weight_room = {gpu: size for gpu, size in weight_room.items() if size > self._largest_module_bytes(dtype)}
        if len(weight_room) < 2 or self.settings.random_init:
            return None
        groups = self._groups_that_hold_model(dtype, weight_room)
        if groups:
            copies = groups if self.hardware.n_workers else groups[:1]
            return self._on_groups(dtype, copies, usable, weight_room, offloads=False)
        if not self._can_offload:
            return None
        # Each GPU leaves room for the layers that are swapped in.
        kept = {gpu: min(size, int(usable[gpu] * (1 + _OFFLOADED_SHARE) / 2)) for gpu, size in weight_room.items()}
        return self._on_groups(dtype, [list(kept)], usable, kept, offloads=True)

    def _groups_that_hold_model(self, dtype: str, weight_room: dict[int, int]) -> list[list[int]]:
        """Cut the GPUs, from the roomiest, into the smallest groups that each have room for all the weights."""

        def holds_model(group: list[int]) -> bool:
            # Whole modules are placed, which can leave nearly one's worth free on each.
            needed = self.weight_bytes(dtype) + len(group) * self._largest_module_bytes(dtype)
            return needed <= sum(weight_room[gpu] for gpu in group)

        gpus = sorted(weight_room, key=lambda gpu: -weight_room[gpu])
        for size in range(2, len(gpus) + 1):
            groups = [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)]
            if holds_model(groups[0]):
                return [group for group in groups if holds_model(group)]
        return []

    def _on_groups(
        self, dtype: str, groups: list[list[int]], usable: dict[int, int], weight_room: dict[int, int], offloads: bool
    ) -> MemoryPlan:
        """Plan a copy of the model on each group of GPUs. All follow the last group, which has least room.

        `usable` gives each GPU's bytes in all, and `weight_room` how many of them the weights may take.
        """
        gpus = sorted(groups[-1])
        if len(groups) > 1:
            # A worker numbers its own GPUs from 0.
            limits = dict(enumerate(weight_room[gpu] for gpu in groups[-1]))
            choice = f"{len(groups)} copies run, each with its layers shared over {len(gpus)} GPUs"
        else:
            limits = {gpu: weight_room[gpu] for gpu in gpus}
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
            choice=f"{self._describe_shortfall(dtype)}, so {choice}.",
        )

    def _offloaded(self, dtype: str, max_memory: int | None) -> MemoryPlan:
        """Plan to keep some weights on one device, within `max_memory` bytes, and have accelerate offload the rest.

        The plan is a refusal if these weights cannot be offloaded, or if the device is too small even without them.
        """
        budget = min(max_memory or self._device_bytes, self._device_bytes)
        min_bytes = self._min_working_bytes(dtype) + 2 * self._largest_module_bytes(dtype)
        kept_bytes = min(int(budget * _OFFLOADED_SHARE), self._device_bytes - min_bytes)
        if not self._can_offload and (kept_bytes < self.weight_bytes(dtype) or self.settings.random_init):
            kind = "Untrained" if self.settings.random_init else "Quantised"
            cause = "Its weights do not fit within --max-memory" if max_memory else self._describe_shortfall(dtype)
            return self._refused(dtype, f"{cause}. {kind} weights cannot be offloaded.")
        if kept_bytes < 0:
            cause = f"With its weights offloaded it would still need {format_bytes(min_bytes)}."
            return self._refused(dtype, f"{self._describe_shortfall(dtype)}. {cause}")
        plan = self._on_one_device(dtype, min(kept_bytes, self.weight_bytes(dtype)), budget)
        if self.hardware.gpu is None:
            plan = replace(plan, weight_limits={"cpu": kept_bytes})
        else:
            on_host = int(self._host_bytes * _OFFLOADED_SHARE)
            limits: dict[int | str, int] = {self.hardware.gpu: kept_bytes, "cpu": on_host}
            plan = replace(plan, weight_limits=limits, host_room=self._host_bytes - on_host)
        if max_memory and min_bytes > max_memory:
            return replace(plan, choice=f"Warning: it needs {format_bytes(min_bytes)}, which is over --max-memory.")
        if max_memory:
            return plan
        shortfall = self._describe_shortfall(dtype)
        choice = f"{shortfall}, so all but {format_bytes(kept_bytes)} of its weights are offloaded: slower."
        return replace(plan, choice=choice)

    def _refuse_if_rows_do_not_fit(self, plan: MemoryPlan) -> MemoryPlan:
        """Return the plan, with a refusal if its gathered rows fit neither on its GPU nor on the host."""
        rows_bytes = self.workload.min_buffer_bytes(plan.compute_dtype)
        room = max(plan.host_room, plan.device_room_for_rows(self.workload))
        if self._on_cpu or plan.refusal or rows_bytes <= room:
            return plan
        cause = f"Its rows need {format_bytes(rows_bytes)} of memory, and there is {format_bytes(room)}."
        return replace(plan, refusal=cause)

    def _refused(self, dtype: str, cause: str) -> MemoryPlan:
        """Return a plan that is a refusal, with this cause."""
        return replace(self._on_one_device(dtype, self.weight_bytes(dtype), self._device_bytes), refusal=cause)

    def _on_one_device(self, dtype: str, weight_bytes: int, budget: int) -> MemoryPlan:
        """Return the plan that puts `weight_bytes` on the device, out of a `budget` of bytes there."""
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

    def _describe_shortfall(self, dtype: str) -> str:
        """Return a clause that says how much memory the model needs, and how much there is."""
        place = "memory" if self._on_cpu else "GPU memory"
        text = f"In {dtype} it needs {format_bytes(self._needed_bytes(dtype))} of {place}"
        if self._batch_bytes(dtype) > self._needed_bytes(dtype) / 4:
            for_text = format_bytes(self._batch_bytes(dtype))
            text += f", {for_text} of it for a text of {self.workload.longest_window:,} tokens"
        each = " for each worker" if self.hardware.n_workers else ""
        return f"{text}, and there is {format_bytes(self._device_bytes)}{each}"

    def _needed_bytes(self, dtype: str) -> int:
        """Return the least memory on one device that runs the model without offloading."""
        return self.weight_bytes(dtype) + self._min_working_bytes(dtype)

    def _min_working_bytes(self, dtype: str) -> int:
        """Return the least memory that the device needs beside the weights."""
        # Rows that a GPU has no room for are gathered on the host.
        rows_bytes = self.workload.min_buffer_bytes(dtype) if self._on_cpu else 0
        return self._batch_bytes(dtype) + rows_bytes

    def _batch_bytes(self, dtype: str) -> int:
        """Return the memory for the smallest batch that a plan may use."""
        return self.workload.batch_bytes(_FEWEST_BATCH_TOKENS, self._bytes_per_token_pair(dtype))

    def _bytes_per_token_pair(self, dtype: str) -> int:
        return self.footprint.attention.bytes_per_token_pair(dtype, self.hardware)

    def _largest_module_bytes(self, dtype: str) -> int:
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
        """Return the memory that a plan may use on the device, which is a GPU or else the host."""
        return self._host_bytes if self._on_cpu else int(self.hardware.gpu_bytes * _GPU_SHARE)

    @property
    def _stays_quantised(self) -> bool:
        """Tell whether the weights are quantised, and will still be once they are loaded."""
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
