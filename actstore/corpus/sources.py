"""Works out what `--data` or `data=` refers to: files, folders, treebanks to download, or tables in memory.

A source is one file, as a `Path`, or one table or list of texts in memory. `load.py` then parses each source.
"""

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
    """The arguments of `--data`. Each item names a file or folder, however much it looks like a text."""


def find_sources(data: Any, text_column: str | None, paths: Iterable[str] = ()) -> list[tuple[str, Any]]:
    """Return each source in the data as a pair: the split that it was given, or "", and the file or table.

    `text_column` and `paths` are the columns that the user has named.
    """
    # A mapping is a table of columns if one of its keys could be the text column. Otherwise its keys are splits.
    headings = text_headings(text_column, paths)
    is_by_split = isinstance(data, Mapping) and not any(plain_heading(name) in headings for name in data)
    data_by_split = data.items() if is_by_split else [("", data)]
    sources = []
    for split, value in data_by_split:
        for own_split, source in _sources_in(value):
            sources.append((split_name(str(own_split or split)), source))

    seen = set()
    for _, source in sources:
        if isinstance(source, Path):
            if source.resolve() in seen:
                raise ActstoreError(f"{source} is given twice, so its texts would be counted twice. Give it once.")
            seen.add(source.resolve())
    return sources


def _sources_in(data: Any) -> Iterator[tuple[str, Any]]:
    """Yield the split and source of a table, of a list of texts, or of each file that some paths lead to."""
    is_dataset = hasattr(data, "to_pandas") and isinstance(data, Sized)
    if isinstance(data, pd.DataFrame | Mapping) or is_dataset:
        yield "", data
        return
    if not isinstance(data, Iterable | os.PathLike):
        raise ActstoreError(f"Cannot read a {type(data).__name__} as data. Give files, a table or a list of texts.")

    rest = iter([data] if isinstance(data, str | os.PathLike) else data)
    first_items = list(islice(rest, 100))
    items = chain(first_items, rest)
    # A list is one of files if half of its items name one, so that a misspelt path is refused and not read as a text.
    are_paths = isinstance(data, str | DataPaths) or 2 * sum(map(_looks_like_path, first_items)) >= len(first_items)
    if not are_paths:
        yield "", list(items) if isinstance(data, Sized) else items
        return

    for item in items:
        split, name = _parse_split_prefix(item)
        dataset_files = _saved_dataset_files(Path(name).expanduser())
        if dataset_files:
            for dataset_split, path in dataset_files:
                yield split or dataset_split, path
        else:
            for path in _files_at(name):
                yield split, path


def _looks_like_path(item: Any) -> bool:
    """Guess whether an item of a list names a file, a folder or a treebank, and so is not a text."""
    if not isinstance(item, str) or len(item) > _LONGEST_PATH or not item.strip():
        return isinstance(item, os.PathLike)
    _, name = _parse_split_prefix(item)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    has_known_suffix = name.endswith(".gz") or (suffix != "" and suffix in SUFFIXES)
    is_written_as_path = not re.search(r"\s", name) and ("/" in name or name.startswith(ud.PREFIX))
    return is_written_as_path or has_known_suffix or os.path.exists(name)


def _parse_split_prefix(item: Any) -> tuple[str, str]:
    """Return the split and the path of `SPLIT=FILE`. The split is "" if there is none, or a file has that very name."""
    if isinstance(item, str) and not os.path.exists(item):
        match = re.fullmatch(r"([\w-]+)=(.+)", item)
        if match:
            return match[1], match[2]
    return "", os.fspath(item)


def _saved_dataset_files(folder: Path) -> list[tuple[str, Path]]:
    """Return the split and path of each data file in a folder from Hugging Face's `save_to_disk`.

    The caches that lie among those files are left out. For any other path, the list is empty.
    """
    try:
        if os.path.isfile(folder / "dataset_dict.json"):
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return [(split, folder / split / name) for split in splits for name in _listed_files(folder / split)]
        if os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json"):
            return [("", folder / name) for name in _listed_files(folder)]
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"Cannot read {folder} as a dataset from save_to_disk: {error}.") from error


def _listed_files(folder: Path) -> list[str]:
    """Return the names of the data files that a saved dataset's `state.json` lists."""
    state = json.loads((folder / "state.json").read_bytes())
    return [file["filename"] for file in state["_data_files"]]


def _files_at(name: str) -> list[Path]:
    """Return the file of this name, or the data files in a folder, or the files of a `ud:` treebank."""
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
    treebank_files = [file for file in files if file.parent == path and ".conllu" in file.suffixes]
    return sorted(treebank_files or files)
