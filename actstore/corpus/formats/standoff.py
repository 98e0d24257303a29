"""Annotations that hold no text and point into a treebank: Universal Propositions 2.0 and SPR2."""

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
_SPR_HOLDS_FROM = 4
_MOST_MISFITS = 0.1
_WORDS = ["first", "last", "first2", "last2"]


@dataclass(frozen=True)
class StandOff:
    """Pairs of spans, with `first`, `last`, `first2` and `last2` counting words from 0 within a sentence.

    A sentence is known by `sent_id`, or by `split` and its `number` there. Any `n_words` and `phrase`
    (of the second span) are checked against it, since another release of a treebank numbers its words differently.
    """

    file: DataFile
    task: str
    needs: str
    pairs: pd.DataFrame

    def lacks_text(self) -> ActstoreError:
        return ActstoreError(
            f"{self.file.path} holds annotations but no text. It needs {self.needs}: "
            "give those files with --data too, or use a store that holds them."
        )

    def attach(self, corpus: Corpus) -> Corpus:
        sentences = corpus.sentences().rename(columns={"first": "offset"})
        sentences["number"] = sentences.groupby("split").cumcount() + 1
        keys = ["sent_id"] if "sent_id" in self.pairs else ["split", "number"]
        in_split = sentences["split"] == split_in(self.file.plain_name)
        sentences = sentences[in_split | ~sentences.duplicated(keys, keep=False)].drop_duplicates(keys, keep=False)
        pairs = self.pairs.merge(sentences[[*keys, "text", "offset", "stop"]], on=keys)
        if not len(pairs):
            raise self.lacks_text()
        fits = self._fits(corpus, pairs)
        if np.mean(~fits) > _MOST_MISFITS:
            raise ActstoreError(
                f"{self.file.path} does not line up with these texts: {np.sum(~fits):,} of its {len(fits):,} pairs, "
                f"the first on line {pairs['line'][~fits].min()}, point at other words. It needs {self.needs}."
            )
        if not fits.all() or len(pairs) < len(self.pairs):
            notify(
                f"{self.file.path.name}: {fits.sum():,} pairs are used. Left out: {len(self.pairs) - len(pairs):,} in "
                f"sentences that were not given, and {np.sum(~fits):,} that do not line up with their sentence."
            )
        pairs = pairs[fits].reset_index(drop=True)
        first, second = (
            corpus.span_of_words(*(pairs[name] + pairs["offset"] for name in ends)) for ends in (_WORDS[:2], _WORDS[2:])
        )
        labels = pairs[[name for name in ("label", "roleset") if name in pairs]]
        return corpus.with_spans(
            self.task, span_table(first.assign(start2=second["start"], end2=second["end"], **labels))
        )

    @staticmethod
    def _fits(corpus: Corpus, pairs: pd.DataFrame) -> np.ndarray:
        length = pairs["stop"] - pairs["offset"]
        fits = (pairs[_WORDS].max(axis=1) < length) & (pairs.get("n_words", length) == length)
        fits &= (
            (pairs["first"] <= pairs["last"]) & (pairs["first2"] <= pairs["last2"]) & (pairs[_WORDS].min(axis=1) >= 0)
        )
        if "phrase" in pairs:
            forms = corpus.lower
            stretches = zip(pairs["offset"] + pairs["first2"], pairs["offset"] + pairs["last2"] + 1, strict=True)
            fits &= [_letters("".join(forms[first:stop])) for first, stop in stretches] == pairs["phrase"].map(_letters)
        return fits.to_numpy()


def looks_like_propositions(lines: Sequence[str]) -> bool:
    return bool(lines) and lines[0].startswith("#") and lines[0].partition("=")[2].split() == _UP_COLUMNS


def looks_like_proto_roles(lines: Sequence[str]) -> bool:
    return any(all(name in line.lower() for name in ("sentence.id", "pred.token", "property")) for line in lines[:10])


def read_propositions(file: DataFile) -> StandOff:
    source = next((line.split()[-2] for _, line in file.lines() if line.startswith("# source_sent_id")), "")
    needs = f"the Universal Dependencies 2.9 treebank that it points into ({source})".removesuffix(" ()")
    pairs = pd.DataFrame(_propositions(file), columns=["line", "sent_id", *_WORDS, "label", "roleset", "n_words"])
    return StandOff(file, "srl", needs, pairs)


def read_proto_roles(file: DataFile) -> StandOff:
    rows = read_rows(file, ["sentence_id"]).table
    if "arg_tokens_begin" not in rows:
        raise ActstoreError(
            f"{file.path} holds SPR1's annotations but no text. They point into the Penn Treebank, which is not "
            "public. Join the two with jiant's scripts, and give the edge-probing JSON lines that those write."
        )
    if absent := {*_SPR_NUMBERS, "arg_phrase", "property", "response"} - set(rows):
        raise ActstoreError(f"{file.path} lacks SPR2's column {min(absent)}.")
    patterns = {"sentence_id": r"\S+ [0-9]{1,9}", "response": "[1-5]|nan|", **dict.fromkeys(_SPR_NUMBERS, "[0-9]{1,9}")}
    for name, pattern in patterns.items():
        if len(wrong := rows[name][~rows[name].str.strip().str.fullmatch(pattern)]):
            raise file.error(wrong.index[0], f"cannot read {wrong.iloc[0]!r} as SPR2's {name}.")
    rows = rows.assign(line=rows.index, response=pd.to_numeric(rows["response"], errors="coerce"))
    place = ["sentence_id", *_SPR_NUMBERS]
    holds = rows.groupby([*place, "property"])["response"].mean().ge(_SPR_HOLDS_FROM)
    labels = holds[holds].reset_index().groupby(place)["property"].agg(spell_set)
    pairs = rows.drop_duplicates(place).join(labels.rename("label"), on=place).fillna({"label": spell_set([])})
    predicate, begin, end = (pairs[name].astype(int) for name in _SPR_NUMBERS)
    source, number = (pairs["sentence_id"].str.split().str[index] for index in (0, 1))
    columns = {
        "line": pairs["line"],
        "split": source.map(split_in),
        "number": number.astype(int),
        "label": pairs["label"],
    }
    columns |= dict(zip(_WORDS, (predicate, predicate, begin, end), strict=True))
    table = pd.DataFrame({**columns, "phrase": pairs["arg_phrase"].map(html.unescape)})
    return StandOff(file, "spr", "Universal Dependencies English 1.2 (en-ud-train.conllu and so on)", table)


def _propositions(file: DataFile) -> Iterator[tuple[object, ...]]:
    sent_id, n_words = "", 0
    pairs: list[tuple[object, ...]] = []
    for number, line in (*file.lines(), (0, "")):
        fields = line.strip().split("\t")
        if not line.strip():
            yield from ((*pair, n_words) for pair in pairs)
            sent_id, n_words, pairs = "", 0, []
        elif line.startswith("#"):
            key, _, value = line[1:].partition("=")
            sent_id = value.strip() if key.strip() == "sent_id" else sent_id
        elif not sent_id or len(fields) > len(_UP_COLUMNS) or len(fields) < 2:
            raise file.error(number, f"expected the columns {' '.join(_UP_COLUMNS)} under a # sent_id.")
        elif fields[0].isdecimal():
            n_words += 1
            for argument in (part for part in "".join(fields[3:]).split("|") if part not in ("", "_")):
                if not (match := re.fullmatch(r"(.+):([0-9]{1,9})-([0-9]{1,9})", argument)):
                    raise file.error(number, f"an argument span must look like A0:1-3, not {argument!r}.")
                words = n_words - 1, n_words - 1, int(match[2]) - 1, int(match[3]) - 1
                pairs.append((number, sent_id, *words, match[1], fields[1]))


def _letters(phrase: str) -> str:
    return "".join(filter(str.isalnum, phrase.lower()))
