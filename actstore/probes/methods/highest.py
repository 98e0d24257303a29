"""The `max` probe: it scores each token linearly and gives a text its highest score, so no short signal is diluted."""

from actstore.probes.methods.sequences import PoolingProbe, max_by_example

_PROBE = PoolingProbe(max_by_example, has_query=False)
jobs = _PROBE.jobs
apply = _PROBE.apply
