"""From `--data [SPLIT=]FILE` arguments to one corpus."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from actstore.corpus.conllu import looks_like_conllu, read_conllu
from actstore.corpus.datafile import DataFile
from actstore.corpus.plaintext import read_plain_text
from actstore.corpus.tables import Corpus, concatenate, repeated
from actstore.messages import ActstoreError, notify, require_choice

FileName = str | os.PathLike[str]
Data = FileName | Iterable[FileName] | Mapping[str, FileName] | Corpus

SAMPLE = Path(__file__).with_name("sample.conllu")
READERS: dict[str, Callable[[DataFile], Corpus]] = {"conllu": read_conllu, "text": read_plain_text}
SPLIT_NAMES = {
    "train": "train",
    "dev": "dev",
    "valid": "dev",
    "validation": "dev",
    "testa": "dev",
    "test": "test",
    "testb": "test",
}


def load_corpus(data: Data, *, format: str | None = None, encoding: str = "utf-8", limit: int | None = None) -> Corpus:
    """Read files into one corpus, in the order given.

    Args:
        data: A file, a list of files (each may be written `SPLIT=FILE`), or a mapping from split to file.
        format: `conllu` or `text`. By default the file's name and first lines decide.
        encoding: The files' text encoding.
        limit: Keep this many texts: the first of each split, in proportion to the splits' sizes.
    """
    if limit is not None and limit < 1:
        raise ActstoreError(f"--limit must be at least 1, not {limit}.")
    corpus = data if isinstance(data, Corpus) else _read_files(_with_splits(data), format, encoding)
    return corpus if limit is None or limit >= len(corpus.texts) else _first_texts(corpus, limit)


def _read_files(files: list[tuple[str, Path]], format: str | None, encoding: str) -> Corpus:
    parts = []
    for split, path in files:
        file = DataFile(path, encoding)
        part = READERS[require_choice("format", format, READERS) if format else _detect_format(file)](file)
        if len(part.texts):
            part.texts["split"] = repeated(split, len(part.texts))
            parts.append(part)
        elif len(files) > 1:
            notify(f"{path} holds no text.")
    if not parts:
        raise ActstoreError(f"There is no text in {', '.join(str(path) for _, path in files) or 'the data'}.")
    return concatenate(_corpus_name([part.name for part in parts]), parts)


def _with_splits(data: FileName | Iterable[FileName] | Mapping[str, FileName]) -> list[tuple[str, Path]]:
    if isinstance(data, Mapping):
        named = [(split, Path(name)) for split, name in data.items()]
    else:
        named = [_split_and_path(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]
    files: dict[Path, tuple[str, Path]] = {}
    for split, given in named:
        path = given.expanduser()
        if not path.is_file():
            raise ActstoreError(f"{path} is a folder. Name the files in it." if path.is_dir() else f"No file {path}.")
        if path.resolve() in files:
            raise ActstoreError(f"{path} is given twice, so its texts would be counted twice. Give it once.")
        files[path.resolve()] = (SPLIT_NAMES.get(split.lower(), split) or _split_from_name(path), path)
    return list(files.values())


def _split_and_path(name: FileName) -> tuple[str, Path]:
    if isinstance(name, str) and not os.path.exists(name) and (match := re.fullmatch(r"([\w-]+)=(.+)", name)):
        return match[1], Path(match[2])
    return "", Path(name)


def _split_from_name(path: Path) -> str:
    for name in (path.name, path.absolute().parent.name):
        splits = {SPLIT_NAMES[part] for part in re.split(r"[\W_]+", name.lower()) if part in SPLIT_NAMES}
        if splits:
            return splits.pop() if len(splits) == 1 else ""
    return ""


def _detect_format(file: DataFile) -> str:
    suffix = Path(file.plain_name).suffix
    first_lines = list(islice((line for _, line in file.lines() if line.strip()), 200))
    if suffix == ".conllu" or looks_like_conllu(first_lines):
        return "conllu"
    if suffix in (".txt", ".text", ""):
        return "text"
    raise ActstoreError(f"Cannot tell the format of {file.path}. Name it with --format: {', '.join(READERS)}.")


def _corpus_name(file_names: list[str]) -> str:
    """What the files' names share, such as `en_gum-ud`."""
    shared = os.path.commonprefix([Path(name).stem for name in file_names])  # noqa: RUF071
    return re.sub(r"[^\w.-]+", "_", shared).strip("_.-") or "corpus"


def _first_texts(corpus: Corpus, limit: int) -> Corpus:
    splits = corpus.texts.groupby("split", observed=True)["text"]
    depth_in_split = (splits.cumcount() / splits.transform("size")).to_numpy()
    keep = np.zeros(len(corpus.texts), bool)
    keep[np.argsort(depth_in_split, kind="stable")[:limit]] = True
    return corpus.keep_texts(keep)
