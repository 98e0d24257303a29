"""The format of a store on disk, which `docs/format.md` specifies."""

from actstore.store.annotations import annotate
from actstore.store.verify import Verification, verify_store
from actstore.store.writer import remove_model

__all__ = ["Verification", "annotate", "remove_model", "verify_store"]
