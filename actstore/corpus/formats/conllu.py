"""Reads CoNLL-U, the format of Universal Dependencies, and Universal Propositions 1.0, which adds columns to it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from actstore.corpus.builder import CorpusBuilder, Range
from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.entities import EntityBrackets, MentionParser
from actstore.corpus.tables import Corpus, column_name, map_categories

# The position of each field in a line. Universal Propositions adds the roleset, and then a field for each predicate.
_ID, _FORM, _LEMMA, _UPOS, _XPOS, _FEATS, _HEAD, _DEPREL, _, _MISC, _ROLESET, _ARGUMENTS = range(12)
_LABEL_FIELDS = {"upos": _UPOS, "xpos": _XPOS, "feats": _FEATS, "dep_head": _HEAD, "deprel": _DEPREL}
_MULTIWORD_ID = re.compile(r"([0-9]+)-([0-9]+)")
_EMPTY_NODE_ID = re.compile(r"[0-9]+\.[0-9]+")


@dataclass
class _Token:
    """A token in CoNLL-U's sense, as it is written in the text: one word, or a multiword token such as French `du`."""

    line: int
    surface: str
    space_after: bool
    word_count: int


@dataclass
class _Sentence:
    """The lines of one sentence that have been read so far."""

    comments: dict[str, str] = field(default_factory=dict)
    tokens: list[_Token] = field(default_factory=list)
    words: list[list[str]] = field(default_factory=list)  # the fields of each word
    word_lines: list[int] = field(default_factory=list)
    words_expected: int = 0  # how many words the tokens stand for
    brackets: list[EntityBrackets] = field(default_factory=list)


def looks_like_conllu(lines: Sequence[str]) -> bool:
    """Tell whether the first line that is not a comment has an ID and at least nine more fields."""
    first = next((line for line in lines if not line.startswith("#")), "")
    return bool(re.match(r"[0-9]+([-.][0-9]+)?(\t[^\t]*){9}", first))


def read_conllu(file: DataFile) -> Corpus:
    """Read a text for each sentence. Any entities go to the span table `ner`, and any semantic roles to `srl`."""
    builder = CorpusBuilder()
    mention_parser = MentionParser(file)
    document = ""
    for sentence in _sentences(file):
        comments = sentence.comments
        document_id = comments.get("newdoc id") or comments.get("newdoc_id")
        if document_id:
            document = document_id
        elif "newdoc" in comments:
            document = f"{file.stem}-{sentence.tokens[0].line}"

        text, ranges = _locate_words(sentence)
        text_labels = {"sent_id": comments.get("sent_id", ""), "document": document}
        builder.add(text, ranges, _word_labels(sentence), text_labels)
        for first, last, entity, label in mention_parser.parse(sentence.brackets, comments.get("global.Entity")):
            builder.add_span("ner", (ranges[first][0], ranges[last][1]), label=label, entity=entity)
        if any(len(word) > _ROLESET for word in sentence.words):
            for predicate, argument, role in _propositions(file, sentence):
                roleset = sentence.words[predicate][_ROLESET]
                builder.add_span("srl", ranges[predicate], ranges[argument], label=role, roleset=roleset)
    corpus = builder.build(file.plain_name)
    _expand_columns(corpus)
    return corpus


def _word_labels(sentence: _Sentence) -> dict[str, Sequence[str]]:
    """Return the annotations of a sentence's words by column, with "" where the file has an underscore."""
    columns = list(zip(*sentence.words, strict=False))
    # An underscore means "no lemma", except for the word that is an underscore.
    lemmas = ["" if word[_LEMMA] == "_" and word[_FORM] != "_" else word[_LEMMA] for word in sentence.words]
    labels: dict[str, Sequence[str]] = {"form": columns[_FORM], "lemma": lemmas}
    for name, position in _LABEL_FIELDS.items():
        labels[name] = ["" if value == "_" else value for value in columns[position]]
    return labels


def _sentences(file: DataFile) -> Iterator[_Sentence]:
    """Yield each sentence of a file, once it has been checked."""
    sentence = _Sentence()
    for number, line in file.lines():
        if line.startswith("#"):
            key, _, value = line[1:].partition("=")
            sentence.comments[key.strip()] = value.strip()
        elif line.strip():
            _add_line(file, sentence, number, line)
        elif sentence.tokens and sentence.words:
            _check_sentence(file, sentence)
            yield sentence
            sentence = _Sentence()
    if sentence.tokens:
        _check_sentence(file, sentence)
        yield sentence


def _add_line(file: DataFile, sentence: _Sentence, number: int, line: str) -> None:
    """Check the line of a word, a multiword token or an empty node, and add it to the sentence.

    An empty node adds nothing but its entity brackets.
    """
    fields = [value.strip(" ") for value in line.rstrip("\t ").split("\t")]
    if len(fields) < 10:
        raise file.error(number, f"CoNLL-U has 10 tab-separated columns, but this line has {len(fields)}.")
    if not fields[_FORM]:
        raise file.error(number, "the FORM column is empty.")
    words_before = len(sentence.words)
    expected_id = str(words_before + 1)
    in_multiword = words_before < sentence.words_expected

    # `word_count` is the number of words in the token that this line starts, or 0 if it starts none.
    if fields[_ID] == expected_id:
        if _parse_features(fields[_FEATS]) is None:
            raise file.error(number, f"FEATS must look like Case=Nom|Number=Sing, not {fields[_FEATS]!r}.")
        sentence.words.append(fields)
        sentence.word_lines.append(number)
        word_count = 0 if in_multiword else 1
    elif _EMPTY_NODE_ID.fullmatch(fields[_ID]):
        word_count = 0
    else:
        id_range = _MULTIWORD_ID.fullmatch(fields[_ID])
        if not id_range or id_range[1] != expected_id or in_multiword:
            advice = " Sentences need a blank line between them." if fields[_ID] == "1" else ""
            raise file.error(number, f"expected word ID {expected_id}, found {fields[_ID]!r}.{advice}")
        word_count = int(id_range[2]) - int(id_range[1]) + 1
        if word_count < 1:
            raise file.error(number, f"the range {fields[_ID]} runs backwards.")

    if "Entity=" in fields[_MISC]:
        entity_item = next((item for item in fields[_MISC].split("|") if item.startswith("Entity=")), "")
        brackets = entity_item.removeprefix("Entity=")
        sentence.brackets.append(EntityBrackets(number, brackets, words_before, len(sentence.words)))
    if word_count:
        space_after = "SpaceAfter=No" not in fields[_MISC].split("|")
        sentence.tokens.append(_Token(number, fields[_FORM], space_after, word_count))
        sentence.words_expected += word_count


def _check_sentence(file: DataFile, sentence: _Sentence) -> None:
    """Refuse a finished sentence that lacks some words of a multiword token, or has a HEAD outside it."""
    if sentence.words_expected > len(sentence.words):
        raise file.error(sentence.tokens[-1].line, "the sentence ends before the words of this multiword token.")
    valid_heads = {"_", "", *map(str, range(len(sentence.words) + 1))}
    for word, line in zip(sentence.words, sentence.word_lines, strict=True):
        if word[_HEAD] not in valid_heads:
            raise file.error(line, f"HEAD must be 0, _ or a word ID of this sentence, not {word[_HEAD]!r}.")


def _propositions(file: DataFile, sentence: _Sentence) -> Iterator[tuple[int, int, str]]:
    """Yield the semantic roles in a sentence: the index of a predicate, that of an argument's head, and the role."""
    predicates = []
    for index, word in enumerate(sentence.words):
        if len(word) > _ROLESET and word[_ROLESET] not in ("_", ""):
            predicates.append(index)

    n_columns = _ARGUMENTS + len(predicates)
    for word, line in zip(sentence.words, sentence.word_lines, strict=True):
        has_too_few = bool(predicates) and len(word) < n_columns
        has_too_many = any(value not in ("_", "") for value in word[n_columns:])
        if has_too_few or has_too_many:
            raise file.error(
                line,
                f"this line has {len(word)} columns. CoNLL-U has 10, and Universal Propositions has 11 and one "
                f"for each predicate, of which this sentence has {len(predicates)}.",
            )

    for column, predicate in enumerate(predicates, start=_ARGUMENTS):
        for index, word in enumerate(sentence.words):
            if word[column] not in ("_", "", "V", "C-V"):  # the last two mark the predicate itself
                yield predicate, index, word[column]


def _locate_words(sentence: _Sentence) -> tuple[str, list[Range]]:
    """Return a sentence's text and each word's range in it.

    The text is the `# text` comment if that fits the tokens, and is otherwise rebuilt from them. The words of a
    multiword token all get the token's whole range, unless they spell it exactly.
    """
    text = sentence.comments.get("text", "")
    starts = _token_starts(text, sentence.tokens)
    if starts is None:
        spaced = [f"{token.surface} " if token.space_after else token.surface for token in sentence.tokens]
        text = "".join(spaced).removesuffix(" ")
        starts = np.cumsum([0, *map(len, spaced[:-1])]).tolist()
    ranges: list[Range] = []
    for token, start in zip(sentence.tokens, starts, strict=True):
        first_word = len(ranges)
        forms = [word[_FORM] for word in sentence.words[first_word : first_word + token.word_count]]
        if "".join(forms) == token.surface:
            for form in forms:
                ranges.append((start, start + len(form)))
                start += len(form)
        else:
            ranges += [(start, start + len(token.surface))] * token.word_count
    return text, ranges


def _token_starts(text: str, tokens: Sequence[_Token]) -> list[int] | None:
    """Return where each token starts in the text, or None unless it consists of just these tokens and whitespace."""
    starts = []
    cursor = 0
    for token in tokens:
        start = text.find(token.surface, cursor)
        if start < 0 or text[cursor:start].strip():
            return None
        starts.append(start)
        cursor = start + len(token.surface)
    return None if text[cursor:].strip() else starts


@lru_cache(maxsize=65536)
def _parse_features(feats: str) -> dict[str, str] | None:
    """Parse a FEATS field such as `Case=Nom|Number=Sing`. Return None if it is malformed."""
    if feats in ("", "_"):
        return {}
    features = {}
    for pair in feats.split("|"):
        name, _, value = pair.partition("=")
        if not name or not value:
            return None
        features[name] = value
    return features


def _expand_columns(corpus: Corpus) -> None:
    """Change the words in place: make HEAD a number, which is -1 if missing, and give each feature its own column."""
    words = corpus.words
    if "dep_head" in words:
        heads = words["dep_head"].array
        words["dep_head"] = np.array([int(head or -1) for head in heads.categories], np.int32)[heads.codes]
    if "feats" in words:
        feats = words["feats"].array
        parsed = {string: _parse_features(string) or {} for string in feats.categories}
        for name in sorted({name for features in parsed.values() for name in features}):
            column = column_name(name)
            if column in words:
                column = f"col_{column}"
            value_in = {string: features.get(name, "") for string, features in parsed.items()}
            words[column] = map_categories(feats, value_in.__getitem__)
