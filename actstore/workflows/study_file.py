"""Reads a study's TOML file, and checks all of it that needs no model. `docs/studies.md` describes it."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from actstore.causal.prompts import CORRUPTED, Prompts
from actstore.causal.settings import SavedEditSettings
from actstore.compute.placement import Placement
from actstore.corpus.datafile import DataFile
from actstore.corpus.load import read_corpus_as, read_data, shaped
from actstore.corpus.settings import CorpusSettings
from actstore.corpus.tables import Corpus
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.finding.names import check_label
from actstore.models.settings import ModelSettings
from actstore.options import parse_names
from actstore.registry import ANALYSES, analysis_named
from actstore.tasks.catalogue import find_task

_OF_STORES = [name for name, listed in ANALYSES.items() if listed.reads_store]
CAUSAL = ("intervene", "patch")  # after the others, whose probes they may use
_OF_THE_CORPUS = ("data", "annotations", "optional", "models", *CorpusSettings.names())


@dataclass(frozen=True)
class Step:
    """One table such as `[[probe]]`."""

    analysis: str
    arguments: dict[str, Any]
    models: list[str] | None  # by their names in the study


@dataclass(frozen=True)
class Subject:
    """A model with the settings that it is extracted with."""

    name: str
    model: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class CorpusStudy:
    corpus: Corpus
    subjects: list[Subject]
    steps: list[Step]


@dataclass(frozen=True)
class Study:
    parts: list[CorpusStudy]
    analogies: list[Subject]
    drop_activations: bool


def read_study(path: Path) -> Study:
    try:
        content = tomllib.loads("\n".join(line for _, line in DataFile(path).lines()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ActstoreError(f"{path} is not valid TOML: {error}.") from error
    with _within(str(path)):
        _check_keys(content, ("models", "extract", "corpora", "analogies", "drop_activations", *_OF_STORES, *CAUSAL))
        if not content.get("corpora"):
            raise ActstoreError("it needs a [corpora.NAME] table with `data`.")
        steps = [
            (kind, index, _with_located_data(table, path.parent) if kind in CAUSAL else table)
            for kind in (*_OF_STORES, *CAUSAL)
            for index, table in enumerate(_listed(content.get(kind, [])), start=1)
        ]
        parts, names = [], set()
        for name, table in content["corpora"].items():
            with _within(f"[corpora.{name}]"):
                extraction = {key: value for key, value in table.items() if key not in _OF_THE_CORPUS}
                subjects = _subjects(
                    table.get("models", content.get("models", [])), content.get("extract", {}) | extraction, path.parent
                )
                names |= {subject.name for subject in subjects}
                corpus = _corpus(check_label(name), table, path.parent)
            if corpus:
                parts.append(CorpusStudy(corpus, subjects, list(_steps(steps, corpus, content["corpora"]))))
        for kind, index, table in steps:
            with _within(f"[[{kind}]] number {index}"):
                for model in parse_names(table.get("models", [])):
                    require_choice("model", model, sorted(names))
        with _within("[analogies]"):
            _check_keys(content.get("analogies", {}), ["models"])
            analogies = (
                _subjects(content["analogies"].get("models", content.get("models", [])), {}, path.parent)
                if "analogies" in content
                else []
            )
        return Study(
            parts, analogies, require_choice("drop_activations", content.get("drop_activations", False), (True, False))
        )


def _corpus(name: str, table: dict[str, Any], folder: Path) -> Corpus | None:
    if "data" not in table:
        raise ActstoreError("it needs `data`.")
    settings = CorpusSettings(**{key: table[key] for key in CorpusSettings.names() if key in table})
    data = [_located(file, folder) for file in _listed(table["data"])]
    if table.get("optional") and not all(os.path.exists(file.partition("=")[2] or file) for file in data):
        notify(f"Leaving out the optional corpus {name}, since {', '.join(data)} is not there.")
        return None
    if unset := re.search(r"\$\{?(\w+)", " ".join(data)):
        raise ActstoreError(f"the environment variable {unset[1]} is not set.")
    corpus = shaped(read_corpus_as(data, settings), settings.context, settings.limit)
    for file in _listed(table.get("annotations", [])):
        corpus = read_data(_located(file, folder), settings).merge_into(corpus, overwrite=False)
    return replace(corpus, name=name)


def _subjects(entries: Any, shared: dict[str, Any], folder: Path) -> list[Subject]:
    subjects = []
    for entry in _listed(entries):
        settings = shared | (entry if isinstance(entry, dict) else {"model": entry})
        _check_keys(settings, ["model", *(name for name in _names_in(ExtractSettings) if name not in _OF_THE_CORPUS)])
        if not isinstance(model := settings.pop("model", None), str):
            raise ActstoreError(f"each model is a name, or a table with `model`, not {entry}.")
        ExtractSettings(**settings)
        if settings.get("adapter", "").startswith((".", "$")):
            settings["adapter"] = _located(settings["adapter"], folder)
        name = settings.get("name") or (f"{model}@random" if settings.get("random_init") else model)
        subjects.append(Subject(name, _located(model, folder) if model.startswith((".", "$")) else model, settings))
    if not subjects:
        raise ActstoreError("it needs `models`, here or at the top of the file.")
    return subjects


def _steps(tables: list[tuple[str, int, dict[str, Any]]], corpus: Corpus, corpora: Mapping[str, Any]) -> Iterator[Step]:
    for kind, index, table in tables:
        with _within(f"[[{kind}]] number {index}"):
            arguments = {key: value for key, value in table.items() if key not in ("corpora", "models")}
            _check_arguments(kind, arguments)
            tasks = parse_names(table.get("tasks", table.get("task", [])))
            if corpus.name not in [
                require_choice("corpus", name, corpora) for name in parse_names(table.get("corpora", list(corpora)))
            ]:
                continue
            with _within(f"for the corpus {corpus.name}"):
                for task in tasks:
                    find_task(corpus, task).build()
        yield Step(kind, arguments, parse_names(table["models"]) if "models" in table else None)


def _check_arguments(kind: str, arguments: dict[str, Any]) -> None:
    types: list[Any] = [analysis_named(kind).settings_type, *([SavedEditSettings] if kind == "intervene" else [])]
    known = [name for settings_type in types for name in _names_in(settings_type) if name != "model"]
    if kind in CAUSAL:  # how the model is loaded and reads text is the study's to say
        known = ["data", *(name for name in known if name not in ModelSettings.names())]
    _check_keys(arguments, ["corpora", "models", *known])
    needed = [
        declared.name for settings_type in types for declared in fields(settings_type) if declared.default is MISSING
    ]
    for name in (*needed, *(["data"] if kind in CAUSAL else [])):
        if not arguments.get(name):
            raise ActstoreError(f"it needs `{name}`.")
    checked = [made(**{key: value for key, value in arguments.items() if key in made.names()}) for made in types]
    if kind in CAUSAL:
        Prompts.read(arguments["data"], checked[0], [CORRUPTED, "answer"] if kind == "patch" else [])


def _with_located_data(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {**table, "data": [_located(file, folder) for file in _listed(table.get("data", []))]}


def _located(name: str, folder: Path) -> str:
    """Paths count from the study's own folder."""
    match = re.fullmatch(r"([\w-]+=)?(.*)", os.path.expandvars(name))
    split, path = (match[1] or "", match[2]) if match else ("", name)
    return split + (
        path if path.startswith(("ud:", "$")) else os.path.normpath(folder.absolute() / Path(path).expanduser())
    )


def _names_in(settings: type[Placement]) -> list[str]:
    return [name for name in settings.names() if name not in Placement.names()]


def _check_keys(table: Mapping[str, Any], known: Any) -> None:
    for key in table:
        require_choice("key", key, known)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ActstoreError as error:
        raise ActstoreError(f"{place}: {error}") from error
    except (TypeError, AttributeError) as error:
        raise ActstoreError(f"{place}: a value has the wrong type ({error}).") from error
