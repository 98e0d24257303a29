"""The format on disk. `docs/format.md` specifies it."""

from actstore.store.annotations import annotate
from actstore.store.verify import Verification, verify_store
from actstore.store.writer import remove_model

__all__ = ["Verification", "annotate", "remove_model", "verify_store"]
