"""A corpus's annotations as labelled examples. `docs/tasks.md` defines each task."""

__all__: list[str] = []
