"""Reads a study's TOML file, and checks all of it that needs no model. `docs/studies.md` describes it."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from actstore.causal.prompts import Prompts
from actstore.causal.settings import SavedEditSettings
from actstore.compute.placement import Placement
from actstore.corpus.datafile import DataFile
from actstore.corpus.load import apply_context_and_limit, read_corpus, read_data
from actstore.corpus.settings import CorpusSettings
from actstore.corpus.tables import Corpus
from actstore.extract.settings import ExtractSettings
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.finding.names import check_label
from actstore.models.settings import ModelSettings
from actstore.options import parse_names
from actstore.registry import ANALYSES, analysis_named
from actstore.tasks.catalogue import find_task

_STORE_ANALYSES = [name for name, listed in ANALYSES.items() if listed.reads_store]
CAUSAL = ("intervene", "patch")  # these run after the others, whose probes they may use
# Any other key of a `[corpora.NAME]` table is a setting of extraction.
_CORPUS_KEYS = ("data", "annotations", "optional", "models", *CorpusSettings.names())


@dataclass(frozen=True)
class Step:
    """An analysis with its arguments, from a table such as `[[probe]]`. Its fields' names go into a journal's keys."""

    analysis: str
    arguments: dict[str, Any]
    models: list[str] | None  # the names of the models that it applies to, or None for all


@dataclass(frozen=True)
class StudyModel:
    """A model with the settings that it is extracted with. Its fields' names go into a journal's keys."""

    name: str  # what steps call it
    model: str  # its id on the Hub, or its path
    settings: dict[str, Any]


@dataclass(frozen=True)
class CorpusStudy:
    """The part of a study that is about one corpus."""

    corpus: Corpus
    models: list[StudyModel]
    steps: list[Step]


@dataclass(frozen=True)
class Study:
    """A study's file, read and checked."""

    parts: list[CorpusStudy]
    analogies: list[StudyModel]  # the models to rank analogies in
    drop_activations: bool


class _StepTable(NamedTuple):
    """A table such as `[[probe]]`, before it has been checked."""

    analysis: str
    place: str  # what messages call it
    content: dict[str, Any]


def read_study(path: Path) -> Study:
    """Read a study and its corpora, and check its settings and tasks. An error says where in the file it is."""
    try:
        content = tomllib.loads("\n".join(line for _, line in DataFile(path).lines()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ActstoreError(f"{path} is not valid TOML: {error}.") from error
    with _errors_within(str(path)):
        return _parse_study(content, path.parent)


def _parse_study(content: dict[str, Any], folder: Path) -> Study:
    """Make a study of its parsed TOML. Its paths are relative to `folder`."""
    _check_keys(content, ("models", "extract", "corpora", "analogies", "drop_activations", *_STORE_ANALYSES, *CAUSAL))
    if not content.get("corpora"):
        raise ActstoreError("it needs a [corpora.NAME] table with `data`.")
    step_tables = _step_tables(content, folder)
    default_models = content.get("models", [])

    parts = []
    model_names = set()
    for name, table in content["corpora"].items():
        with _errors_within(f"[corpora.{name}]"):
            own_settings = {key: value for key, value in table.items() if key not in _CORPUS_KEYS}
            settings = content.get("extract", {}) | own_settings
            models = _parse_models(table.get("models", default_models), settings, folder)
            model_names |= {model.name for model in models}
            corpus = _load_corpus(check_label(name, "corpus", "Name it"), table, folder)
        if corpus is not None:
            steps = list(_steps_for_corpus(step_tables, corpus, content["corpora"]))
            parts.append(CorpusStudy(corpus, models, steps))

    for step_table in step_tables:
        with _errors_within(step_table.place):
            for model_name in parse_names(step_table.content.get("models", [])):
                require_choice("model", model_name, sorted(model_names))

    analogies = []
    if "analogies" in content:
        with _errors_within("[analogies]"):
            _check_keys(content["analogies"], ["models"])
            analogies = _parse_models(content["analogies"].get("models", default_models), {}, folder)
    drop_activations = require_choice("drop_activations", content.get("drop_activations", False), (True, False))
    return Study(parts, analogies, drop_activations)


def _step_tables(content: dict[str, Any], folder: Path) -> list[_StepTable]:
    """List a study's tables of analyses in the order that they run in, with the paths of their data resolved."""
    step_tables = []
    for analysis in (*_STORE_ANALYSES, *CAUSAL):
        for number, table in enumerate(_as_list(content.get(analysis, [])), start=1):
            if analysis in CAUSAL:
                table = {**table, "data": [_resolve_path(file, folder) for file in _as_list(table.get("data", []))]}
            step_tables.append(_StepTable(analysis, f"[[{analysis}]] number {number}", table))
    return step_tables


def _load_corpus(name: str, table: dict[str, Any], folder: Path) -> Corpus | None:
    """Read the data and annotations of a `[corpora.NAME]` table. Return None if it is optional and lacks a file."""
    if "data" not in table:
        raise ActstoreError("it needs `data`.")
    settings = CorpusSettings(**{key: table[key] for key in CorpusSettings.names() if key in table})
    data = [_resolve_path(file, folder) for file in _as_list(table["data"])]
    paths_without_splits = [re.sub(r"^[\w-]+=", "", file) for file in data]
    if table.get("optional") and not all(map(os.path.exists, paths_without_splits)):
        notify(f"Leaving out the optional corpus {name}, since {', '.join(data)} is not there.")
        return None
    unset = re.search(r"\$\{?(\w+)", " ".join(data))
    if unset:
        raise ActstoreError(f"the environment variable {unset[1]} is not set.")
    corpus = apply_context_and_limit(read_corpus(data, settings), settings.context, settings.limit)
    for file in _as_list(table.get("annotations", [])):
        corpus = read_data(_resolve_path(file, folder), settings).merge_into(corpus, overwrite=False)
    return replace(corpus, name=name)


def _parse_models(entries: Any, shared_settings: dict[str, Any], folder: Path) -> list[StudyModel]:
    """Check the value of a `models` key. Each entry is a name, or a table whose settings override the shared ones."""
    known_keys = ["model", *(name for name in _setting_names(ExtractSettings) if name not in _CORPUS_KEYS)]
    models = []
    for entry in _as_list(entries):
        settings = shared_settings | (entry if isinstance(entry, dict) else {"model": entry})
        _check_keys(settings, known_keys)
        model = settings.pop("model", None)
        if not isinstance(model, str):
            raise ActstoreError(f"each model is a name, or a table with `model`, not {entry}.")
        ExtractSettings(**settings)  # this refuses bad values

        if settings.get("name"):
            name = settings["name"]
        elif settings.get("random_init"):
            name = f"{model}@random"
        else:
            name = model
        if settings.get("adapter", "").startswith((".", "$")):
            settings["adapter"] = _resolve_path(settings["adapter"], folder)
        if model.startswith((".", "$")):
            model = _resolve_path(model, folder)
        models.append(StudyModel(name, model, settings))
    if not models:
        raise ActstoreError("it needs `models`, here or at the top of the file.")
    return models


def _steps_for_corpus(step_tables: list[_StepTable], corpus: Corpus, corpora: Mapping[str, Any]) -> Iterator[Step]:
    """Check every table, and yield a step for each that applies to this corpus, which must have the table's tasks."""
    for analysis, place, table in step_tables:
        with _errors_within(place):
            arguments = {key: value for key, value in table.items() if key not in ("corpora", "models")}
            _check_arguments(analysis, arguments)
            tasks = parse_names(table.get("tasks", table.get("task", [])))
            corpus_names = parse_names(table.get("corpora", list(corpora)))
            for name in corpus_names:
                require_choice("corpus", name, corpora)
            if corpus.name not in corpus_names:
                continue
            with _errors_within(f"for the corpus {corpus.name}"):
                for task in tasks:
                    find_task(corpus, task).build()
        models = parse_names(table["models"]) if "models" in table else None
        yield Step(analysis, arguments, models)


def _check_arguments(analysis: str, arguments: dict[str, Any]) -> None:
    """Refuse a step's arguments if one is unknown, missing or invalid. A causal step's prompts are read too."""
    settings_types: list[Any] = [analysis_named(analysis).settings_type]
    if analysis == "intervene":
        settings_types.append(SavedEditSettings)
    known = []
    required = []
    for settings_type in settings_types:
        known += [name for name in _setting_names(settings_type) if name != "model"]
        required += [declared.name for declared in fields(settings_type) if declared.default is MISSING]
    if analysis in CAUSAL:
        # The study's `models` say how a model is loaded and reads text, so the step may not.
        known = ["data", *(name for name in known if name not in ModelSettings.names())]
        required.append("data")

    _check_keys(arguments, ["corpora", "models", *known])
    for name in required:
        if not arguments.get(name):
            raise ActstoreError(f"it needs `{name}`.")
    settings = []
    for settings_type in settings_types:
        own_arguments = {key: value for key, value in arguments.items() if key in settings_type.names()}
        settings.append(settings_type(**own_arguments))  # this refuses bad values
    if analysis in CAUSAL:
        required_columns = settings[0].required_columns if analysis == "patch" else []
        Prompts.read(arguments["data"], settings[0], required_columns)


def _resolve_path(name: str, folder: Path) -> str:
    """Expand the environment variables in `FILE` or `SPLIT=FILE`, and make its path absolute from the study's folder.

    A `ud:` treebank, or a path that starts with a variable that is not set, is not taken to be in that folder.
    """
    match = re.fullmatch(r"([\w-]+=)?(.*)", os.path.expandvars(name))
    split_prefix = (match[1] or "") if match else ""
    path = match[2] if match else name
    if not path.startswith(("ud:", "$")):
        path = os.path.normpath(folder.absolute() / Path(path).expanduser())
    return split_prefix + path


def _setting_names(settings_type: type[Placement]) -> list[str]:
    """Return the settings that a study's file may give. Those that say where to run are left to `run_study`."""
    return [name for name in settings_type.names() if name not in Placement.names()]


def _check_keys(table: Mapping[str, Any], known: Any) -> None:
    """Refuse any key of a table that is not among the known ones."""
    for key in table:
        require_choice("key", key, known)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _errors_within(place: str) -> Iterator[None]:
    """Put `place` in front of any error's message, and explain the errors that a value of the wrong type causes."""
    try:
        yield
    except ActstoreError as error:
        raise ActstoreError(f"{place}: {error}") from error
    except (TypeError, AttributeError) as error:
        raise ActstoreError(f"{place}: a value has the wrong type ({error}).") from error
