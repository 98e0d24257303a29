"""Parses the `Entity=` brackets that GUM and CorefUD put in CoNLL-U's MISC column.

A mention opens at its first word with `(e1-person`, and closes at its last with `e1)`. Mentions can be nested.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from actstore.corpus.datafile import DataFile

_BRACKET = re.compile(r"(\()?([^()]+)(\))?")


class EntityBrackets(NamedTuple):
    """The value of `Entity=` on one line of a sentence."""

    line: int
    value: str
    first_word: int  # the number of the sentence's words before this line
    stop_word: int  # one more than that if the line is a word, and the same if it is not


class _OpenMention(NamedTuple):
    first_word: int
    entity_type: str
    line: int


class MentionParser:
    """Parses the mentions of one file, a sentence at a time."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._field_names: list[str] | None = None

    def parse(self, brackets: Sequence[EntityBrackets], declared: str | None) -> list[tuple[int, int, str, str]]:
        """Return a sentence's mentions in order, each as its first word, last word, entity and type.

        `declared` is the sentence's `# global.Entity` comment, if any. It names a bracket's fields from then on.
        """
        if declared:
            self._field_names = declared.split("-")
        open_mentions: dict[str, list[_OpenMention]] = defaultdict(list)  # a stack for each entity
        mentions = []
        for line, value, first_word, stop_word in brackets:
            for opens, content, closes in _BRACKET.findall(value):
                entity, entity_type = self._entity_and_type(content.split("-"))
                if opens:
                    open_mentions[entity].append(_OpenMention(first_word, entity_type, line))
                if not closes:
                    continue
                if not open_mentions[entity]:
                    raise self._file.error(line, f"Entity= closes {entity}, which this sentence has not opened.")
                mention = open_mentions[entity].pop()
                if mention.first_word < stop_word:  # else it holds only empty nodes
                    # Each piece of a discontinuous mention, such as `e7[1/2]`, counts as a mention.
                    entity_id = entity.partition("[")[0]
                    mentions.append((mention.first_word, stop_word - 1, entity_id, mention.entity_type))
        for entity, unclosed in open_mentions.items():
            if unclosed:
                raise self._file.error(unclosed[0].line, f"Entity= opens {entity}, which this sentence does not close.")
        return sorted(mentions)

    def _entity_and_type(self, values: list[str]) -> tuple[str, str]:
        """Pick the entity's id and its type out of a bracket's fields. A closing bracket has only the id."""
        if len(values) == 1:
            return values[0], ""
        if self._field_names:
            names = self._field_names
        elif values[1].isdecimal():  # early releases of GUM declare no fields, and put the type first
            names = ["etype", "eid"]
        else:
            names = ["eid", "etype"]
        fields = dict(zip(names, values, strict=False))
        entity = fields.get("eid") or fields.get("GRP") or values[0]
        entity_type = fields.get("etype") or fields.get("entity", "")
        return entity, entity_type
