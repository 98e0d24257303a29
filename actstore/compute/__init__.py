"""Where work runs: Dask, NumPy or CuPy, and progress."""

__all__: list[str] = []
