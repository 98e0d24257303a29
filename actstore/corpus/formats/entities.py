"""The `Entity=` brackets that GUM and CorefUD put in CoNLL-U's MISC column."""

import re
from collections import defaultdict
from collections.abc import Sequence

from actstore.corpus.datafile import DataFile

_BRACKET = re.compile(r"(\()?([^()]+)(\))?")


class Mentions:
    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._names: list[str] | None = None

    def of(
        self, brackets: Sequence[tuple[int, str, int, int]], declared: str | None
    ) -> list[tuple[int, int, str, str]]:
        """A sentence's mentions as first word, last word, entity and type. `declared` is `# global.Entity`."""
        self._names = declared.split("-") if declared else self._names
        opened: dict[str, list[tuple[int, str, int]]] = defaultdict(list)
        mentions = []
        for line, value, first, stop in brackets:
            for opens, content, closes in _BRACKET.findall(value):
                entity, label = self._entity_and_type(content.split("-"))
                if opens:
                    opened[entity].append((first, label, line))
                if closes and not opened[entity]:
                    raise self._file.error(line, f"Entity= closes {entity}, which this sentence has not opened.")
                if closes and (start := opened[entity].pop())[0] < stop:  # else it holds only empty nodes
                    # Each piece of a discontinuous mention, such as `e7[1/2]`, counts as a mention.
                    mentions.append((start[0], stop - 1, entity.partition("[")[0], start[1]))
        for entity, starts in opened.items():
            if starts:
                raise self._file.error(starts[0][2], f"Entity= opens {entity}, which this sentence does not close.")
        return sorted(mentions)

    def _entity_and_type(self, values: list[str]) -> tuple[str, str]:
        if len(values) == 1:
            return values[0], ""
        # Early releases of GUM declare no fields, and put the type first.
        names = self._names or (["etype", "eid"] if values[1].isdecimal() else ["eid", "etype"])
        named = dict(zip(names, values, strict=False))
        return named.get("eid") or named.get("GRP") or values[0], named.get("etype") or named.get("entity", "")
