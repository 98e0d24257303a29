"""Reads stand-off annotations, which hold no text and point into the sentences of a treebank.

The formats are Universal Propositions 2.0, for semantic roles, and SPR2, for semantic proto-roles. Both label pairs of
a predicate and an argument.
"""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.corpus.builder import span_table
from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.delimited import read_rows
from actstore.corpus.tables import Corpus, spell_set, split_in
from actstore.messages import ActstoreError, notify

_UP_COLUMNS = ["ID", "UP:PRED", "UP:ARGHEADS", "UP:ARGSPANS"]
_SPR_NUMBERS = ["pred_token", "arg_tokens_begin", "arg_tokens_end"]
_SPR_MIN_RESPONSE = 4  # a property applies if the annotators' mean response, from 1 to 5, is at least this
_MAX_MISALIGNED_SHARE = 0.1
_WORD_INDICES = ["first", "last", "first2", "last2"]


@dataclass(frozen=True)
class StandOff:
    """A file's labelled pairs of spans, before they are attached to a corpus.

    In `pairs`, the columns `first`, `last`, `first2` and `last2` count words from 0 within a sentence. The sentence is
    known by `sent_id`, or by `split` and its `number` there. Any `n_words`, and any `phrase` of the second span, are
    checked against it, since another release of a treebank numbers its words differently.
    """

    file: DataFile
    task: str  # the name of the span table that the pairs go to
    treebank: str  # a description of the treebank that they point into, for messages
    pairs: pd.DataFrame

    def missing_text_error(self) -> ActstoreError:
        """Return the error to raise when the sentences that this file points into were not given."""
        return ActstoreError(
            f"{self.file.path} holds annotations but no text. It needs {self.treebank}: "
            "give those files with --data too, or use a store that holds them."
        )

    def attach(self, corpus: Corpus) -> Corpus:
        """Return the corpus with the pairs that line up with its sentences as spans. Refuse it if too many do not."""
        pairs = self._pairs_with_sentences(corpus)
        if not len(pairs):
            raise self.missing_text_error()
        lines_up = _lines_up(corpus, pairs)
        n_misaligned = np.sum(~lines_up)
        if np.mean(~lines_up) > _MAX_MISALIGNED_SHARE:
            raise ActstoreError(
                f"{self.file.path} does not line up with these texts: {n_misaligned:,} of its {len(pairs):,} pairs, "
                f"the first on line {pairs['line'][~lines_up].min()}, point at other words. It needs {self.treebank}."
            )
        n_without_sentence = len(self.pairs) - len(pairs)
        if n_misaligned or n_without_sentence > 0:
            notify(
                f"{self.file.path.name}: {lines_up.sum():,} pairs are used. Left out: {n_without_sentence:,} in "
                f"sentences that were not given, and {n_misaligned:,} that do not line up with their sentence."
            )

        pairs = pairs[lines_up].reset_index(drop=True)
        offset = pairs["offset"]
        predicates = corpus.span_of_words(pairs["first"] + offset, pairs["last"] + offset)
        arguments = corpus.span_of_words(pairs["first2"] + offset, pairs["last2"] + offset)
        labels = pairs[[name for name in ("label", "roleset") if name in pairs]]
        spans = predicates.assign(start2=arguments["start"], end2=arguments["end"], **labels)
        return corpus.with_spans(self.task, span_table(spans))

    def _pairs_with_sentences(self, corpus: Corpus) -> pd.DataFrame:
        """Return the pairs whose sentence the corpus has, with its `text` and its words from `offset` up to `stop`."""
        sentences = corpus.sentences().rename(columns={"first": "offset"})
        sentences["number"] = sentences.groupby("split").cumcount() + 1
        keys = ["sent_id"] if "sent_id" in self.pairs else ["split", "number"]
        # Where sentences share an id, take the one in the split that this file is named after, or else none.
        is_unique = ~sentences.duplicated(keys, keep=False)
        in_own_split = sentences["split"] == split_in(self.file.plain_name)
        sentences = sentences[in_own_split | is_unique].drop_duplicates(keys, keep=False)
        return self.pairs.merge(sentences[[*keys, "text", "offset", "stop"]], on=keys)


def _lines_up(corpus: Corpus, pairs: pd.DataFrame) -> np.ndarray:
    """Return a mask of the pairs that lie within their sentence, and agree with it on any `n_words` and `phrase`."""
    n_words = pairs["stop"] - pairs["offset"]
    lines_up = (pairs[_WORD_INDICES].min(axis=1) >= 0) & (pairs[_WORD_INDICES].max(axis=1) < n_words)
    lines_up &= (pairs["first"] <= pairs["last"]) & (pairs["first2"] <= pairs["last2"])
    if "n_words" in pairs:
        lines_up &= pairs["n_words"] == n_words
    if "phrase" in pairs:
        forms = corpus.lower
        argument_words = zip(pairs["offset"] + pairs["first2"], pairs["offset"] + pairs["last2"] + 1, strict=True)
        phrases = [_letters("".join(forms[first:stop])) for first, stop in argument_words]
        lines_up &= phrases == pairs["phrase"].map(_letters)
    return lines_up.to_numpy()


def looks_like_propositions(lines: Sequence[str]) -> bool:
    """Tell whether a file's first line declares the columns of Universal Propositions 2.0."""
    return bool(lines) and lines[0].startswith("#") and lines[0].partition("=")[2].split() == _UP_COLUMNS


def looks_like_proto_roles(lines: Sequence[str]) -> bool:
    """Tell whether one of a file's first lines has the headings of SPR."""
    for line in lines[:10]:
        if all(heading in line.lower() for heading in ("sentence.id", "pred.token", "property")):
            return True
    return False


def read_propositions(file: DataFile) -> StandOff:
    """Read a file of Universal Propositions 2.0 as pairs for the task `srl`."""
    treebank = "the Universal Dependencies 2.9 treebank that it points into"
    source = next((line.split()[-2] for _, line in file.lines() if line.startswith("# source_sent_id")), "")
    if source:
        treebank += f" ({source})"
    columns = ["line", "sent_id", *_WORD_INDICES, "label", "roleset", "n_words"]
    return StandOff(file, "srl", treebank, pd.DataFrame(_proposition_rows(file), columns=columns))


def read_proto_roles(file: DataFile) -> StandOff:
    """Read SPR2's ratings as pairs for the task `spr`. A pair's label is the set of properties that apply to it."""
    rows = read_rows(file, ["sentence_id"]).table
    _check_proto_roles(file, rows)
    rows = rows.assign(line=rows.index, response=pd.to_numeric(rows["response"], errors="coerce"))
    pair_key = ["sentence_id", *_SPR_NUMBERS]
    applies = rows.groupby([*pair_key, "property"])["response"].mean().ge(_SPR_MIN_RESPONSE)
    labels = applies[applies].reset_index().groupby(pair_key)["property"].agg(spell_set)
    pairs = rows.drop_duplicates(pair_key).join(labels.rename("label"), on=pair_key).fillna({"label": spell_set([])})

    file_and_number = pairs["sentence_id"].str.split()
    predicate = pairs["pred_token"].astype(int)
    columns = {
        "line": pairs["line"],
        "split": file_and_number.str[0].map(split_in),
        "number": file_and_number.str[1].astype(int),
        "label": pairs["label"],
        "first": predicate,
        "last": predicate,
        "first2": pairs["arg_tokens_begin"].astype(int),
        "last2": pairs["arg_tokens_end"].astype(int),
        "phrase": pairs["arg_phrase"].map(html.unescape),
    }
    treebank = "Universal Dependencies English 1.2 (en-ud-train.conllu and so on)"
    return StandOff(file, "spr", treebank, pd.DataFrame(columns))


def _check_proto_roles(file: DataFile, rows: pd.DataFrame) -> None:
    """Refuse a table that is SPR1, lacks one of SPR2's columns, or has a malformed cell."""
    if "arg_tokens_begin" not in rows:
        raise ActstoreError(
            f"{file.path} holds SPR1's annotations but no text. They point into the Penn Treebank, which is not "
            "public. Join the two with jiant's scripts, and give the edge-probing JSON lines that those write."
        )
    absent = {*_SPR_NUMBERS, "arg_phrase", "property", "response"} - set(rows)
    if absent:
        raise ActstoreError(f"{file.path} lacks SPR2's column {min(absent)}.")
    patterns = {"sentence_id": r"\S+ [0-9]{1,9}", "response": "[1-5]|nan|", **dict.fromkeys(_SPR_NUMBERS, "[0-9]{1,9}")}
    for name, pattern in patterns.items():
        wrong = rows[name][~rows[name].str.strip().str.fullmatch(pattern)]
        if len(wrong):
            raise file.error(wrong.index[0], f"cannot read {wrong.iloc[0]!r} as SPR2's {name}.")


def _proposition_rows(file: DataFile) -> Iterator[tuple[object, ...]]:
    """Yield a row for each argument of each predicate, with the columns that `read_propositions` names."""
    sent_id = ""
    n_words = 0
    pairs: list[tuple[object, ...]] = []
    # A further blank line ends the last sentence.
    for number, line in (*file.lines(), (0, "")):
        fields = line.strip().split("\t")
        if not line.strip():
            for pair in pairs:
                yield (*pair, n_words)
            sent_id = ""
            n_words = 0
            pairs = []
        elif line.startswith("#"):
            key, _, value = line[1:].partition("=")
            if key.strip() == "sent_id":
                sent_id = value.strip()
        elif not sent_id or len(fields) > len(_UP_COLUMNS) or len(fields) < 2:
            raise file.error(number, f"expected the columns {' '.join(_UP_COLUMNS)} under a # sent_id.")
        elif fields[0].isdecimal():
            predicate = n_words
            n_words += 1
            roleset = fields[1]
            for role, first, last in _parse_arguments(file, number, "".join(fields[3:])):
                pairs.append((number, sent_id, predicate, predicate, first, last, role, roleset))


def _parse_arguments(file: DataFile, line: int, cell: str) -> Iterator[tuple[str, int, int]]:
    """Parse a cell such as `A0:1-3|A1:5-5`. Yield each argument's role, and its first and last word counted from 0."""
    for argument in cell.split("|"):
        if argument in ("", "_"):
            continue
        match = re.fullmatch(r"(.+):([0-9]{1,9})-([0-9]{1,9})", argument)
        if not match:
            raise file.error(line, f"an argument span must look like A0:1-3, not {argument!r}.")
        yield match[1], int(match[2]) - 1, int(match[3]) - 1


def _letters(phrase: str) -> str:
    """Keep only the letters and digits of a phrase, in lower case, so that it can be compared however it was split."""
    return "".join(filter(str.isalnum, phrase.lower()))
