"""`max`: each token is scored linearly, and a text has its highest score, so a short signal is not diluted."""

from actstore.probes.methods.sequences import Pooler, highest_of_each

_POOLER = Pooler(highest_of_each, has_query=False)
jobs, apply = _POOLER.jobs, _POOLER.apply
