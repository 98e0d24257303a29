"""Opens a model for a command: plans its memory, loads it, and offers its trial. Every command does so through here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from accelerate.utils import align_module_device

from actstore.compute.cluster import Cluster
from actstore.compute.hardware import Hardware
from actstore.compute.memory import free_memory
from actstore.models.checking.trial import Trial, try_model
from actstore.models.loaded import LoadedModel
from actstore.models.memory.capacity import MemoryPlan, Workload
from actstore.models.running.engines import Engine, cluster_for, open_engine
from actstore.models.sources import ModelSource
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Windows
from actstore.options import Numbers
from actstore.points import Point

IN_THIS_PROCESS = Cluster(None, None)  # no workers, and no notice of where the work runs


@dataclass(frozen=True)
class OpenModel:
    """A model that is loaded, in this process or on every worker."""

    source: ModelSource
    workload: Workload
    memory: MemoryPlan
    cluster: Cluster
    engine: Engine

    def run_trial(
        self,
        windows: Windows,
        tokens: np.ndarray,
        *,
        components: Sequence[str] = (),
        layers: Numbers | None = None,
        points: Sequence[Point] = (),
        may_be_longer: bool = False,
        needs_peaks: bool = False,
    ) -> Trial:
        """Run the trial on the windows that hold a few of `tokens`, which are rows of the table of tokens.

        It checks these `layers` of these `components`, and any further `points`. `may_be_longer` says that texts longer
        than these windows will be run too. `needs_peaks` says that its `peaks` must be those of these very texts.
        """
        return try_model(
            self.source,
            self.engine,
            windows,
            tokens,
            components,
            layers,
            points,
            may_be_longer=may_be_longer,
            needs_peaks=needs_peaks,
        )

    def batching(self, trial: Trial, buffer_bytes_per_token: float = 0) -> Batching:
        """Return the batching that the trial allows, in the size that the user gave or else the largest that fits."""
        batch_tokens = self.source.settings.batch_tokens or self.memory.batch_tokens(
            self.workload, buffer_bytes_per_token
        )
        return replace(trial.allowed_batching, batch_tokens=batch_tokens)


@contextmanager
def open_model(
    source: ModelSource, workload: Workload, *, memory: MemoryPlan | None = None, cluster: Cluster | None = None
) -> Iterator[OpenModel]:
    """Load a model where its settings say, or refuse it if it cannot fit.

    Extraction gives the `memory` that it planned for its estimate, and a `cluster` that serves all its checkpoints.
    """
    if memory is None:
        memory = source.plan_memory(workload, source.survey(), source.compute_dtype)
        memory.announce(source.label)
    with ExitStack() as opened:
        cluster = cluster or opened.enter_context(cluster_for(source, memory))
        engine = opened.enter_context(open_engine(source, memory, cluster))
        yield OpenModel(source, workload, memory, cluster, engine)
    source.clean_up()


def input_embeddings(source: ModelSource) -> np.ndarray:
    """Return a model's `(vocabulary, width)` table of embeddings, loading it on the CPU."""
    workload = Workload(source.architecture.width, 0)
    memory = source.plan_memory(workload, Hardware(free_memory()), source.compute_dtype)
    memory.announce(source.label)
    with open_model(source, workload, memory=memory, cluster=IN_THIS_PROCESS) as model:
        return model.engine.call(_read_embeddings)


def _read_embeddings(model: LoadedModel) -> np.ndarray:
    """Return the `(vocabulary, width)` input embeddings in float32, with any adapter's change to them."""
    embeddings = model.runner.base.get_input_embeddings()
    if not isinstance(embeddings, torch.nn.Embedding):  # an adapter wraps it, and `weight` is only the base's
        ids = torch.arange(len(embeddings.weight), device=model.runner.device)
        with torch.no_grad():
            return embeddings(ids).cpu().float().numpy()
    with align_module_device(embeddings):
        return embeddings.weight.detach().cpu().float().numpy()
