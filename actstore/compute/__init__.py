"""Where work runs: the Dask cluster, NumPy or CuPy, and progress."""

__all__: list[str] = []
