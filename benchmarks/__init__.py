"""Times actstore beside its alternatives. `docs/benchmarks.md` has the method and the figures."""
