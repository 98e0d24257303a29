"""Reads the residual stream as logits, through whatever a model does after its last block, and without its blocks.

No module names are assumed. Each block is replaced by a stand-in without weights, which returns the vectors that are to
be read. The model's own code then applies its final norm, any projection or factor, and its head.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from actstore.compute.memory import is_out_of_memory
from actstore.corpus.tables import digest_of
from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import HookPoint, leading_tensor
from actstore.models.backends.head import Head
from actstore.models.backends.runner import EnoughCaptured, running_part
from actstore.models.structure.paths import outermost_lists
from actstore.models.weights.fingerprints import weight_checksums

_TRIAL_ROWS = 5
# A model's code takes either a tensor from each block, or a tuple that starts with one.
_BLOCK_RESULTS: list[Callable[[torch.Tensor], Any]] = [
    lambda stream: stream,
    lambda stream: (stream, None),
    lambda stream: (stream, None, None),
]


@dataclass
class _BlockResult:
    """What every stand-in of one model returns."""

    value: Any = None


class _StandIn(torch.nn.Module):
    """Takes a block's place. It keeps the block's plain attributes, since a model may ask for its kind of attention."""

    def __init__(self, block: torch.nn.Module, result: _BlockResult) -> None:
        super().__init__()
        own: Any = vars(self)
        own.update({name: value for name, value in vars(block).items() if name not in own and not callable(value)})
        self.result = result

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self.result.value


def replace_blocks(model: torch.nn.Module) -> None:
    """Put a stand-in in the place of every block, in the towers for images and sound too."""
    result = _BlockResult()
    for blocks in list(outermost_lists(model)):
        for index, block in enumerate(blocks):
            blocks[index] = _StandIn(block, result)


def copy_without_blocks(model: torch.nn.Module) -> torch.nn.Module:
    """Return a float32 copy of a loaded model, with stand-ins for its blocks, which are not copied."""
    result = _BlockResult()
    stand_ins = {id(block): _StandIn(block, result) for blocks in outermost_lists(model) for block in blocks}
    copied = copy.deepcopy(model, stand_ins)
    if any(weight.is_meta for weight in copied.parameters()):
        raise ActstoreError("The lens cannot read a head that is offloaded. Use the files that were extracted from.")
    return copied.float().eval()


class Readout:
    """A model without its blocks, whose residual stream has this `width`. Making one checks it on a few vectors."""

    def __init__(self, model: Any, width: int, device: str) -> None:
        self._model = model.to(device)
        self._result = next(module.result for module in model.modules() if isinstance(module, _StandIn))
        self._head_input = HookPoint(model.get_output_embeddings(), "input")
        self.device = torch.device(device)
        self.width = width
        generator = torch.Generator().manual_seed(0)
        trial_rows = torch.randn((_TRIAL_ROWS, width), generator=generator).to(device)
        for as_result in _BLOCK_RESULTS:
            self._as_result = as_result
            if self._reads_each_row(trial_rows):
                self._result.value = as_result(trial_rows[:, None].clone())
                self.head = Head(model, self._inputs(_TRIAL_ROWS))
                return
        raise ActstoreError(
            f"The lens cannot read this {model.config.model_type} model: its logits do not follow from its last "
            "block's output alone."
        )

    def head_input(self, rows: torch.Tensor, *, is_normed: bool = False) -> torch.Tensor:
        """Return what the head reads if `(rows, width)` vectors leave the last block, or else the final norm."""
        captured: list[Any] = []

        def capture(value: Any) -> None:
            captured.append(leading_tensor(value))
            raise EnoughCaptured

        stream = rows[:, None]  # each a text of one token
        self._result.value = self._as_result(stream.clone())
        with ExitStack() as hooks, torch.inference_mode(), suppress(EnoughCaptured):
            if is_normed:
                base = running_part(self._model)
                for module in {base, getattr(base, "decoder", base)}:  # OPT's head calls its decoder directly
                    hooks.enter_context(HookPoint(module, "output").attach(lambda _: stream))
            hooks.enter_context(self._head_input.attach(capture))
            self._model(**self._inputs(len(rows)))
        return captured[0].reshape(len(rows), -1)

    def _inputs(self, n_rows: int, token_id: int = 5) -> dict[str, Any]:
        """Return arguments that run the model on texts of one token, whose embeddings the stand-ins ignore."""
        ids = torch.full((n_rows, 1), token_id, device=self.device)
        has_cache = getattr(self._model.config.get_text_config(), "use_cache", False)
        return {"input_ids": ids, "use_cache": False} if has_cache else {"input_ids": ids}

    def _reads_each_row(self, rows: torch.Tensor) -> bool:
        """Tell whether the model runs, and each row's logits depend on that row, and on no other row or token."""

        def logits(stream: torch.Tensor, token_id: int) -> torch.Tensor:
            self._result.value = self._as_result(stream[:, None].clone())
            with torch.inference_mode():
                return self._model(**self._inputs(len(stream), token_id)).logits

        try:
            together = logits(rows, 5)
            last_two = logits(rows[-2:], 6)
        except Exception as error:  # a model that expects another kind of result fails in its own way
            if is_out_of_memory(error):
                raise
            return False
        if together.shape[:-1] != (len(rows), 1) or torch.equal(together[0], together[1]):
            return False
        return bool((together[-2:] - last_two).norm() <= 1e-3 * last_two.norm())


def digest_of_weights(model: torch.nn.Module) -> str:
    """Hash the weights of a model without its blocks. A fingerprint leaves out the head."""
    return digest_of(sorted(weight_checksums(model).values()))
