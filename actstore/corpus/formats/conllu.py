"""CoNLL-U, the format of Universal Dependencies, and Universal Propositions 1.0, which adds columns to it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.entities import Mentions
from actstore.corpus.tables import Corpus, column_name, map_categories

_ID, _FORM, _LEMMA, _UPOS, _XPOS, _FEATS, _HEAD, _DEPREL, _, _MISC, _ROLESET, _ARGUMENTS = range(12)
_LABEL_FIELDS = {"upos": _UPOS, "xpos": _XPOS, "feats": _FEATS, "dep_head": _HEAD, "deprel": _DEPREL}
_MULTIWORD_ID = re.compile(r"([0-9]+)-([0-9]+)")
_EMPTY_NODE_ID = re.compile(r"[0-9]+\.[0-9]+")


@dataclass
class _Token:
    """What is written in the text: one word, or a multiword token."""

    line: int
    surface: str
    space_after: bool
    word_count: int


@dataclass
class _Sentence:
    comments: dict[str, str] = field(default_factory=dict)
    tokens: list[_Token] = field(default_factory=list)
    words: list[list[str]] = field(default_factory=list)
    word_lines: list[int] = field(default_factory=list)
    words_promised: int = 0
    brackets: list[tuple[int, str, int, int]] = field(default_factory=list)  # line, Entity=, first word, stop word


def looks_like_conllu(lines: Sequence[str]) -> bool:
    first = next((line for line in lines if not line.startswith("#")), "")
    return bool(re.match(r"[0-9]+([-.][0-9]+)?(\t[^\t]*){9}", first))


def read_conllu(file: DataFile) -> Corpus:
    builder = CorpusBuilder()
    document, mentions = "", Mentions(file)
    for sentence in _sentences(file):
        unnamed = f"{file.stem}-{sentence.tokens[0].line}" if "newdoc" in sentence.comments else document
        document = sentence.comments.get("newdoc id") or sentence.comments.get("newdoc_id") or unnamed
        text, ranges = _locate_words(sentence)
        fields = list(zip(*sentence.words, strict=False))
        labels = {name: ["" if value == "_" else value for value in fields[i]] for name, i in _LABEL_FIELDS.items()}
        # An underscore means "no lemma", except for the word that is an underscore.
        lemmas = ["" if word[_LEMMA] == "_" != word[_FORM] else word[_LEMMA] for word in sentence.words]
        builder.add(
            text,
            ranges,
            {"form": fields[_FORM], "lemma": lemmas, **labels},
            {"sent_id": sentence.comments.get("sent_id", ""), "document": document},
        )
        for first, last, entity, label in mentions.of(sentence.brackets, sentence.comments.get("global.Entity")):
            builder.add_span("ner", (ranges[first][0], ranges[last][1]), label=label, entity=entity)
        if any(len(word) > _ROLESET for word in sentence.words):
            for predicate, argument, role in _propositions(file, sentence):
                builder.add_span(
                    "srl", ranges[predicate], ranges[argument], label=role, roleset=sentence.words[predicate][_ROLESET]
                )
    corpus = builder.build(file.plain_name)
    _expand_columns(corpus)
    return corpus


def _sentences(file: DataFile) -> Iterator[_Sentence]:
    sentence = _Sentence()
    for number, line in file.lines():
        if line.startswith("#"):
            key, _, value = line[1:].partition("=")
            sentence.comments[key.strip()] = value.strip()
        elif line.strip():
            _add_line(file, sentence, number, line)
        elif sentence.tokens and sentence.words:
            yield _checked(file, sentence)
            sentence = _Sentence()
    if sentence.tokens:
        yield _checked(file, sentence)


def _add_line(file: DataFile, sentence: _Sentence, number: int, line: str) -> None:
    fields = [value.strip(" ") for value in line.rstrip("\t ").split("\t")]
    if len(fields) < 10:
        raise file.error(number, f"CoNLL-U has 10 tab-separated columns, but this line has {len(fields)}.")
    if not fields[_FORM]:
        raise file.error(number, "the FORM column is empty.")
    expected = str(len(sentence.words) + 1)
    in_multiword = len(sentence.words) < sentence.words_promised
    if fields[_ID] == expected:
        if _parse_features(fields[_FEATS]) is None:
            raise file.error(number, f"FEATS must look like Case=Nom|Number=Sing, not {fields[_FEATS]!r}.")
        sentence.words.append(fields)
        sentence.word_lines.append(number)
        word_count = 0 if in_multiword else 1
    elif (match := _MULTIWORD_ID.fullmatch(fields[_ID])) and match[1] == expected and not in_multiword:
        word_count = int(match[2]) - int(match[1]) + 1
        if word_count < 1:
            raise file.error(number, f"the range {fields[_ID]} runs backwards.")
    elif _EMPTY_NODE_ID.fullmatch(fields[_ID]):
        word_count = 0
    else:
        advice = " Sentences need a blank line between them." if fields[_ID] == "1" else ""
        raise file.error(number, f"expected word ID {expected}, found {fields[_ID]!r}.{advice}")
    if "Entity=" in fields[_MISC]:
        brackets = next((item[7:] for item in fields[_MISC].split("|") if item.startswith("Entity=")), "")
        sentence.brackets.append((number, brackets, int(expected) - 1, len(sentence.words)))
    if word_count:
        space_after = "SpaceAfter=No" not in fields[_MISC].split("|")
        sentence.tokens.append(_Token(number, fields[_FORM], space_after, word_count))
        sentence.words_promised += word_count


def _checked(file: DataFile, sentence: _Sentence) -> _Sentence:
    if sentence.words_promised > len(sentence.words):
        raise file.error(sentence.tokens[-1].line, "the sentence ends before the words of this multiword token.")
    valid_heads = {"_", "", *map(str, range(len(sentence.words) + 1))}
    for word, line in zip(sentence.words, sentence.word_lines, strict=True):
        if word[_HEAD] not in valid_heads:
            raise file.error(line, f"HEAD must be 0, _ or a word ID of this sentence, not {word[_HEAD]!r}.")
    return sentence


def _propositions(file: DataFile, sentence: _Sentence) -> Iterator[tuple[int, int, str]]:
    """Each predicate, the head word of each of its arguments, and that argument's role."""
    predicates = [
        index for index, word in enumerate(sentence.words) if word[_ROLESET:_ARGUMENTS] not in ([], ["_"], [""])
    ]
    for word, line in zip(sentence.words, sentence.word_lines, strict=True):
        if (len(word) < _ARGUMENTS + len(predicates) and predicates) or set(word[_ARGUMENTS + len(predicates) :]) - {
            "_",
            "",
        }:
            raise file.error(
                line,
                f"this line has {len(word)} columns. CoNLL-U has 10, and Universal Propositions has 11 and one "
                f"for each predicate, of which this sentence has {len(predicates)}.",
            )
    for column, predicate in enumerate(predicates, start=_ARGUMENTS):
        roles = enumerate(word[column] for word in sentence.words)
        yield from ((predicate, index, role) for index, role in roles if role not in ("_", "", "V", "C-V"))


def _locate_words(sentence: _Sentence) -> tuple[str, list[Range]]:
    """The text as written, and each word's range in it."""
    text = sentence.comments.get("text", "")
    starts = _token_starts(text, sentence.tokens)
    if starts is None:
        spaced = [f"{token.surface} " if token.space_after else token.surface for token in sentence.tokens]
        text, starts = "".join(spaced).removesuffix(" "), np.cumsum([0, *map(len, spaced[:-1])]).tolist()
    ranges: list[Range] = []
    for token, start in zip(sentence.tokens, starts, strict=True):
        forms = [word[_FORM] for word in sentence.words[len(ranges) : len(ranges) + token.word_count]]
        if "".join(forms) == token.surface:
            for form in forms:
                ranges.append((start, start + len(form)))
                start += len(form)
        else:
            ranges += [(start, start + len(token.surface))] * token.word_count
    return text, ranges


def _token_starts(text: str, tokens: Sequence[_Token]) -> list[int] | None:
    """Where each token starts, or None unless the tokens and whitespace are all that the text holds."""
    starts, cursor = [], 0
    for token in tokens:
        start = text.find(token.surface, cursor)
        if start < 0 or text[cursor:start].strip():
            return None
        starts.append(start)
        cursor = start + len(token.surface)
    return None if text[cursor:].strip() else starts


@lru_cache(maxsize=65536)
def _parse_features(feats: str) -> dict[str, str] | None:
    pairs = [pair.partition("=") for pair in feats.split("|")] if feats not in ("", "_") else []
    return {name: value for name, _, value in pairs} if all(name and value for name, _, value in pairs) else None


def _expand_columns(corpus: Corpus) -> None:
    """Make HEAD a number, and give each feature a column of its own."""
    words = corpus.words
    if "dep_head" in words:
        heads = words["dep_head"].array
        words["dep_head"] = np.array([int(head or -1) for head in heads.categories], np.int32)[heads.codes]
    if "feats" in words:
        feats = words["feats"].array
        parsed = {value: _parse_features(value) or {} for value in feats.categories}
        for name in sorted({name for features in parsed.values() for name in features}):
            column = column_name(name)
            values = {value: features.get(name, "") for value, features in parsed.items()}
            words[f"col_{column}" if column in words else column] = map_categories(feats, values.__getitem__)
