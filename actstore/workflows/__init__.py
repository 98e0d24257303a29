"""What joins several packages: the demo, scoring, generation, monitors, autoencoders, analogies and studies."""

from actstore.lenses.analysis import lens
from actstore.workflows.analogies import rank_analogies
from actstore.workflows.autoencoders.encoding import encode
from actstore.workflows.demo import run_demo
from actstore.workflows.generation import generate
from actstore.workflows.monitor import Monitor
from actstore.workflows.scoring import score
from actstore.workflows.study import StudyOutcome, run_study

__all__ = ["Monitor", "StudyOutcome", "encode", "generate", "lens", "rank_analogies", "run_demo", "run_study", "score"]
