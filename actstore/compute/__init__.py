"""Decides where work runs and what it may use: cores, memory, GPUs, the Dask cluster, and NumPy or CuPy."""

__all__: list[str] = []
