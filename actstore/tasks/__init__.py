"""Turns a corpus's annotations into labelled examples. `docs/tasks.md` defines each task."""

__all__: list[str] = []
