"""What `--data` and `data=` can be: files, folders, treebanks to download, and tables in memory."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.corpus import ud
from actstore.corpus.formats.detection import SUFFIXES
from actstore.corpus.formats.rows import plain_heading, text_headings
from actstore.corpus.tables import split_name
from actstore.messages import ActstoreError

MAX_FILES = 100_000
_NOT_DATA = re.compile(r"(\.|~\$).*|(readme|licen[cs]e|copying|contributing).*|.*\.(md|pdf|py|log)", re.IGNORECASE)
_LONGEST_PATH = 1024


class DataPaths(list[str]):
    """What `--data` was given. Each item names a file or folder, however much it looks like a text."""


def find_sources(data: Any, text_column: str | None) -> list[tuple[str, Any]]:
    """Each file or table, with the split that it was given, if any."""
    headings = text_headings(text_column)
    by_split = isinstance(data, Mapping) and not any(plain_heading(name) in headings for name in data)
    given = data.items() if by_split else [("", data)]
    sources = [
        (split_name(str(prefix or split)), source) for split, value in given for prefix, source in _sources_in(value)
    ]
    seen = set()
    for path in (source for _, source in sources if isinstance(source, Path)):
        if path.resolve() in seen:
            raise ActstoreError(f"{path} is given twice, so its texts would be counted twice. Give it once.")
        seen.add(path.resolve())
    return sources


def _sources_in(data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, pd.DataFrame | Mapping) or (hasattr(data, "to_pandas") and isinstance(data, Sized)):
        yield "", data
        return
    if not isinstance(data, Iterable | os.PathLike):
        raise ActstoreError(f"Cannot read a {type(data).__name__} as data. Give files, a table or a list of texts.")
    rest = iter([data] if isinstance(data, str | os.PathLike) else data)
    first = list(islice(rest, 100))
    items = chain(first, rest)
    # A list is one of files if half of its items name one, so that a misspelt path is refused and not read as a text.
    if isinstance(data, str | DataPaths) or 2 * sum(map(_names_a_file, first)) >= len(first):
        for split, name in map(_split_and_name, items):
            if saved := _saved_dataset(Path(name).expanduser()):
                yield from ((split or saved_split, path) for saved_split, path in saved)
            else:
                yield from ((split, path) for path in _files_at(name))
    else:
        yield "", list(items) if isinstance(data, Sized) else items


def _names_a_file(item: Any) -> bool:
    if not isinstance(item, str) or len(item) > _LONGEST_PATH or not item.strip():
        return isinstance(item, os.PathLike)
    name = _split_and_name(item)[1]
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    spelt_as_path = not re.search(r"\s", name) and ("/" in name or name.startswith(ud.PREFIX))
    return spelt_as_path or name.endswith(".gz") or bool(suffix and suffix in SUFFIXES) or os.path.exists(name)


def _split_and_name(item: Any) -> tuple[str, str]:
    if isinstance(item, str) and not os.path.exists(item) and (match := re.fullmatch(r"([\w-]+)=(.+)", item)):
        return match[1], match[2]
    return "", os.fspath(item)


def _saved_dataset(folder: Path) -> list[tuple[str, Path]]:
    """The splits and files of a folder from `save_to_disk`, without the caches that lie among them."""
    try:
        if os.path.isfile(folder / "dataset_dict.json"):
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return [(split, folder / split / file) for split in splits for file in _saved_files(folder / split)]
        is_dataset = os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")
        return [("", folder / file) for file in _saved_files(folder)] if is_dataset else []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"Cannot read {folder} as a dataset from save_to_disk: {error}.") from error


def _saved_files(folder: Path) -> list[str]:
    return [file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]


def _files_at(name: str) -> list[Path]:
    if name.startswith(ud.PREFIX):
        return ud.treebank_files(name)
    path = Path(name).expanduser()
    if os.path.isfile(path):
        return [path]
    if not name or not os.path.isdir(path):
        raise ActstoreError(f"No file {name[:_LONGEST_PATH]}.")
    files = []
    for file in path.rglob("*"):
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts)):
            files.append(file)
        if len(files) > MAX_FILES:
            raise ActstoreError(f"{path} is over the limit of {MAX_FILES:,} files.")
    if not files:
        raise ActstoreError(f"The folder {path} holds no data files.")
    # A treebank's repository also has statistics, and sources that are not part of the release.
    return sorted([file for file in files if file.parent == path and ".conllu" in file.suffixes] or files)
