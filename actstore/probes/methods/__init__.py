"""A module per probe, each with `jobs(work)` to fit it and `apply(arrays, layers, subset)` to run a saved one."""
