"""A language model, knowing no store: finding, loading and running it."""

__all__: list[str] = []
