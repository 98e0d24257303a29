"""The workflows that join several packages: the demo, scoring, generation, monitors, analogies and studies."""

from actstore.workflows.analogies import rank_analogies
from actstore.workflows.demo import run_demo
from actstore.workflows.generation import generate
from actstore.workflows.monitor import Monitor
from actstore.workflows.scoring import score
from actstore.workflows.study import StudyOutcome, run_study

__all__ = ["Monitor", "StudyOutcome", "generate", "rank_analogies", "run_demo", "run_study", "score"]
