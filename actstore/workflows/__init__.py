"""What needs both a model and probes."""

from actstore.workflows.analogies import rank_analogies
from actstore.workflows.demo import run_demo
from actstore.workflows.scoring import score
from actstore.workflows.study import StudyOutcome, run_study

__all__ = ["StudyOutcome", "rank_analogies", "run_demo", "run_study", "score"]
