"""The replies that a store holds, and which of them a model can call its own."""

from collections.abc import Sequence

from actstore.corpus.replies import parse_ids
from actstore.corpus.tables import REPLY_ID, TOKEN_IDS
from actstore.models.running.generating import Reply
from actstore.store.corpus.root import CORPUS_MANIFEST, read_manifest
from actstore.store.io.files import Files
from actstore.store.writer import stored_plan
from actstore.workflows.samples import Samples

# This release made a reply's id from the request alone, with the model's label but not its identity.
_RELEASE_WITHOUT_WRITERS = "0.1.0"


class StoredReplies:
    """A store as it is now, seen by the model with this label."""

    def __init__(self, files: Files, label: str) -> None:
        self.manifest = read_manifest(files) if files.exists(CORPUS_MANIFEST) else None
        self.replies: dict[str, Reply] = {}  # by id
        self._plan = stored_plan(files, label) if self.manifest else None
        self._ids: list[str] = []
        has_written = False
        corpus = self.manifest and self.manifest.read(files.read_table)
        if corpus and TOKEN_IDS in corpus.spans and {"stop_reason", "generated_by"} <= set(corpus.texts):
            self._ids = corpus.texts[REPLY_ID].tolist()
            rows = zip(self._ids, corpus.spans[TOKEN_IDS]["reply"], corpus.texts["stop_reason"], strict=True)
            self.replies = {reply_id: Reply(parse_ids(ids), reason) for reply_id, ids, reason in rows}
            has_written = bool((corpus.texts["generated_by"] == label).any())
        self.was_removed = has_written and self._plan is None

    def ids_for(self, samples: Samples, fingerprint: str | None) -> dict[str, str]:
        """By request, the id that its reply has or will get. `fingerprint` is the model's, if it has been loaded.

        The stored model stands in for one that is not loaded, since extraction refuses any other under its label.
        """
        if self._plan is None:
            return samples.reply_ids(fingerprint or "")
        ids = samples.reply_ids(self._plan.provenance.fingerprint)
        # A model that was stored since then may be a successor of the one that wrote those replies.
        if self._plan.provenance.versions.get("actstore") == _RELEASE_WITHOUT_WRITERS:
            ids |= {key: key for key in ids if key in self.replies}
        return ids

    def is_one_addition(self, ids: Sequence[str]) -> bool:
        """Tell whether these very replies, in this order, are what one command added to the store."""
        if self.manifest is None:
            return False
        bounds = (self.manifest.first_texts[[run.start, run.stop]] for run in self.manifest.additions)
        return any(self._ids[first:stop] == list(ids) for first, stop in bounds)
