"""Runs a study: each corpus through each model and analysis, skipping what an earlier run finished.

`study_file.py` reads what to run, and `journal.py` remembers what is done. A step is one analysis with its arguments.
Where a step may be None, that stands for extraction alone, which is all that a corpus without analyses gets.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from actstore.analysis.driver import run_together
from actstore.causal.patching import patch
from actstore.causal.saved import intervene_with_saved
from actstore.compute.checksums import checksum
from actstore.compute.placement import Placement
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import digest_of
from actstore.extract.estimate import Estimate
from actstore.extract.run import estimate_extraction, extract_activations
from actstore.messages import ActstoreError, format_bytes, notify
from actstore.models.finding.checkpoints import find_checkpoints
from actstore.models.finding.names import stored_label
from actstore.models.settings import ModelSettings
from actstore.query.store import source_of
from actstore.registry import analyse, analysis_named
from actstore.results.folder import REPORT, ResultsFolder
from actstore.results.ledger import Receipt
from actstore.results.receipts import collecting_receipts
from actstore.store.activations.plan import stored_labels
from actstore.store.annotations import with_annotations_of
from actstore.store.corpus.root import read_manifest
from actstore.store.io.files import Files, Location
from actstore.store.writer import remove_model
from actstore.workflows.analogies import rank_analogies
from actstore.workflows.journal import Journal, ModelStep, key_of, state_of_store
from actstore.workflows.study_file import CAUSAL, CorpusStudy, Step, Study, StudyModel, read_study

_SHARING_LAYERS = ("probe", "pca", "erase")
_STEP_FAILURES = (ActstoreError, RuntimeError, MemoryError)  # PyTorch raises the last two


@dataclass
class StudyOutcome:
    """What `run_study` did. Printing it gives a summary."""

    report: Path | None = None
    """The path of the report, once there are results."""
    steps_run: int = 0
    """How many analyses were run because they were not already done."""
    costs: dict[str, Estimate] = field(default_factory=dict)
    """After a dry run, an estimate for each extraction that is still to do."""
    failures: list[str] = field(default_factory=list)
    """A line for each model or analysis that failed."""
    drops_activations: bool = False
    """Whether the study deletes each model's activations once they are analysed."""

    def __str__(self) -> str:
        lines = [f"{name}: {estimate}." for name, estimate in self.costs.items()]
        if self.costs:
            total = Estimate.total(list(self.costs.values()), delete_downloads=False)
            # Each model is downloaded once, however many corpora it reads.
            downloads = {cost.labels[0]: cost.download_bytes for cost in self.costs.values()}
            lines.append(f"In all: {replace(total, download_bytes=sum(downloads.values()))}.")
        if self.costs and self.drops_activations:
            largest = format_bytes(max(cost.disk_bytes for cost in self.costs.values()))
            lines.append(f"Activations are dropped once analysed, so at most {largest} is stored at once.")
        lines += [f"FAILED {failure}" for failure in self.failures]
        if not lines and not self.steps_run:
            lines.append("Nothing to do: the study is complete.")
        if self.report:
            lines.append(f"Report: {self.report}")
        return "\n".join(lines)


@dataclass(frozen=True)
class _Checkpoint:
    """One revision of a study's model. Its fields' names go into the journal's keys, so they must not change."""

    subject: StudyModel  # the model, with this revision alone in its settings
    label: str  # its label in the store
    stamp: str  # identifies its files


def run_study(file: Location, out: Location | None = None, *, dry_run: bool = False, **placement: Any) -> StudyOutcome:
    """Run the study in a file. A model or analysis that fails is listed in the outcome, and the rest go on.

    Args:
        file: The study, in TOML.
        out: The folder for its stores and results. Default: one named after the file, in the current folder.
        dry_run: Only check the study and estimate its cost.
        **placement: Where to run: `workers`, `gpus` or `scheduler`.
    """
    Placement(**placement)  # this refuses bad settings before the study is read
    study = read_study(Path(file))
    folder = Path(out or Path(file).stem)
    return _StudyRunner(study, folder, dry_run, placement).run()


class _StudyRunner:
    """One call of `run_study`."""

    def __init__(self, study: Study, folder: Path, dry_run: bool, placement: dict[str, Any]) -> None:
        self._study = study
        self._folder = folder
        self._dry_run = dry_run
        self._placement = placement
        self._results = ResultsFolder(folder / "results")
        self._outcome = StudyOutcome(drops_activations=study.drop_activations)
        self._journal = Journal(self._results)

    def run(self) -> StudyOutcome:
        """Run every corpus, then the analogies, and then bring the report up to date."""
        for part in self._study.parts:
            name = part.corpus.name
            checkpoints = [checkpoint for model in part.models for checkpoint in self._find_checkpoints(model, name)]
            if len({checkpoint.label for checkpoint in checkpoints}) < len(checkpoints):
                raise ActstoreError(f"Two models of the corpus {name} have the same label. Give one a `name`.")
            if self._study.drop_activations:  # only one model's activations are stored at a time
                for checkpoint in checkpoints:
                    self._run_corpus(part, [checkpoint])
            else:
                self._run_corpus(part, checkpoints)
        for model in self._study.analogies:
            for checkpoint in self._find_checkpoints(model, "analogies"):
                self._run_analogies(checkpoint)
        if self._results.exists and not self._dry_run:
            self._update_report()
        return self._outcome

    def _update_report(self) -> None:
        """Write the report, unless it exists and no step has been run since it was written."""
        path = self._results.path / REPORT
        self._outcome.report = path
        self._results.restore_summary()
        report_step = ModelStep("report", self._journal.state)
        if self._outcome.steps_run or not self._journal.is_done(report_step) or not path.exists():
            from actstore.report import write_report

            write_report(self._results.path, full=True)
            self._journal.add([report_step])

    def _find_checkpoints(self, model: StudyModel, needed_for: str) -> list[_Checkpoint]:
        """Return a checkpoint for each of a model's revisions. If that fails, note it under `needed_for`."""
        settings = model.settings
        adapter = settings.get("adapter")
        is_random = bool(settings.get("random_init"))
        checkpoints = []
        with self._noting_failure(f"{needed_for}, {model.name}"):
            for found in find_checkpoints(model.model, settings.get("revisions"), adapter):
                revisions = [found.revision] if found.revision else None
                at_revision = replace(model, settings={**settings, "revisions": revisions})
                label = stored_label(model.model, settings.get("name"), found.revision, is_random, adapter)
                checkpoints.append(_Checkpoint(at_revision, label, found.stamp))
        return checkpoints

    def _run_analogies(self, checkpoint: _Checkpoint) -> None:
        """Rank the bundled analogies in a checkpoint's embeddings, unless that is done."""
        slot = key_of("analogies", checkpoint.label)
        step = ModelStep(slot, key_of("analogies", checkpoint), ["analogies"], {"model": [checkpoint.label]})
        if self._journal.is_done(step) or self._dry_run:
            return
        with self._noting_failure(f"analogies, {checkpoint.label}"), collecting_receipts() as receipts:
            rank_analogies(checkpoint.subject.model, out=self._results.path, **checkpoint.subject.settings)
            self._record([step], receipts)

    def _run_corpus(self, part: CorpusStudy, checkpoints: Sequence[_Checkpoint]) -> None:
        """Extract the checkpoints that have steps left on this corpus, and run those steps. Then drop what may go."""
        store = self._folder / "stores" / f"{part.corpus.name}.zarr"
        progress = _CorpusProgress(part, checkpoints, store, self._journal)
        steps: list[Step | None] = [*part.steps] or [None]
        to_do = [(step, progress.pending(step)) for step in steps]

        extracted = []
        for checkpoint in checkpoints:
            is_needed = any(checkpoint in pending for _, pending in to_do)
            if is_needed and self._extract(part, checkpoint, store):
                extracted.append(checkpoint)

        ready_by_step = [[checkpoint for checkpoint in pending if checkpoint in extracted] for _, pending in to_do]
        shared_receipts = self._analyse_together(part.corpus.name, steps, ready_by_step, store)
        for index, ((step, pending), ready) in enumerate(zip(to_do, ready_by_step, strict=True)):
            if not ready:
                continue
            if index in shared_receipts:
                receipts = shared_receipts[index]
                succeeded = True
            else:
                with collecting_receipts() as receipts:
                    succeeded = self._analyse(part.corpus.name, step, ready, store)
            self._journal.refresh()
            if succeeded:
                # A comparison that lacked one of its models is not done for any of them.
                is_complete = len(ready) == len(pending) or not _is_comparison(step)
                done = ready if is_complete else []
                self._record([progress.model_step(step, checkpoint) for checkpoint in done], receipts)

        if self._study.drop_activations and part.steps and not self._dry_run:
            for checkpoint in checkpoints:
                has_steps_left = any(checkpoint in progress.pending(step) for step in steps)
                if not has_steps_left and checkpoint.label in stored_labels(Files(store)):
                    remove_model(store, checkpoint.label)

    def _extract(self, part: CorpusStudy, checkpoint: _Checkpoint, store: Path) -> bool:
        """Extract a checkpoint, or in a dry run only estimate that. Return whether its activations are now stored."""
        name = f"{part.corpus.name}, {checkpoint.label}"
        model = checkpoint.subject.model
        arguments = {**checkpoint.subject.settings, **self._placement}
        with self._noting_failure(name):
            if self._dry_run:
                self._outcome.costs[name] = estimate_extraction(model, part.corpus, store, **arguments)
                return False
            notify(f"Study: {name}.")
            extract_activations(model, part.corpus, store, **arguments)
            return True
        return False

    def _analyse(self, corpus: str, step: Step | None, checkpoints: Sequence[_Checkpoint], store: Path) -> bool:
        """Run a step's analysis on these checkpoints, and return whether it succeeded."""
        if step is None:
            return True
        labels = [checkpoint.label for checkpoint in checkpoints]
        name = f"{corpus}, {step.analysis} on {', '.join(labels)}"
        arguments = {**step.arguments, **self._placement}
        with self._noting_failure(name):
            notify(f"Study: {name}.")
            if step.analysis in CAUSAL:
                for checkpoint in checkpoints:
                    _run_causal(step.analysis, checkpoint, corpus, self._results.path, arguments)
            else:
                analyse(step.analysis, store, self._results.path, **arguments, model=labels)
            return True
        return False

    def _analyse_together(
        self, corpus: str, steps: Sequence[Step | None], ready_by_step: Sequence[Sequence[_Checkpoint]], store: Path
    ) -> dict[int, list[Receipt]]:
        """Run the steps that can share one reading of each layer, and return their receipts by their index.

        If anything fails, return none. The steps then run one by one, which keeps what has finished, and shows which
        step it is that fails.
        """
        sharing = {}
        for index, (step, ready) in enumerate(zip(steps, ready_by_step, strict=True)):
            if step and ready and step.analysis in _SHARING_LAYERS:
                sharing[index] = (step, [checkpoint.label for checkpoint in ready])
        if len(sharing) < 2:
            return {}
        with suppress(*_STEP_FAILURES):
            source = source_of(store)
            analyses = []
            for step, labels in sharing.values():
                notify(f"Study: {corpus}, {step.analysis} on {', '.join(labels)}.")
                analysis_type: Any = analysis_named(step.analysis)
                settings = analysis_type.settings_type(**step.arguments, **self._placement, model=labels)
                analyses.append(analysis_type(source, settings))
            return dict(zip(sharing, run_together(analyses, self._results.path), strict=True))
        return {}

    def _record(self, steps: list[ModelStep], receipts: Sequence[Receipt]) -> None:
        """Count one analysis as run, and enter its steps in the journal."""
        self._journal.add(steps, receipts)
        self._outcome.steps_run += 1

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        """Catch a failure within the block, and list it in the outcome, so that the study can go on."""
        try:
            yield
        except _STEP_FAILURES as error:
            self._outcome.failures.append(f"{what}: {error}")
            notify(f"Study: going on without {self._outcome.failures[-1]}")


class _CorpusProgress:
    """Asks the journal which steps are left for some checkpoints on one corpus."""

    def __init__(self, part: CorpusStudy, checkpoints: Sequence[_Checkpoint], store: Path, journal: Journal) -> None:
        self._part = part
        self._checkpoints = checkpoints
        self._store = store
        self._journal = journal
        tables = [part.corpus.texts, part.corpus.words, *part.corpus.spans.values()]
        self._corpus_digest = digest_of(*(table[name] for table in tables for name in table))

    def pending(self, step: Step | None) -> list[_Checkpoint]:
        """Return the checkpoints that a step must be run on. A comparison is run on all of its own, or on none."""
        checkpoints = _checkpoints_of(step, self._checkpoints)
        undone = [checkpoint for checkpoint in checkpoints if not self._is_done(step, checkpoint)]
        return checkpoints if undone and _is_comparison(step) else undone

    def model_step(self, step: Step | None, checkpoint: _Checkpoint) -> ModelStep:
        """Identify a step of a checkpoint for the journal, with a key of all that its results depend on."""
        corpus_name = self._part.corpus.name
        call = None if step is None else (step.analysis, step.arguments)
        compared = [other.label for other in _checkpoints_of(step, self._checkpoints)] if _is_comparison(step) else []
        further_inputs = [*_other_stores(step), *_causal_inputs(step, self._part)]
        slot = key_of(corpus_name, call, checkpoint.label)
        key = key_of(corpus_name, self._corpus_digest, call, compared, checkpoint, *further_inputs)
        rows = {"model": [checkpoint.label]}
        if step and step.analysis not in CAUSAL:  # a causal analysis names its rows after its prompts instead
            rows["corpus"] = [corpus_name]
        files = Files(self._store)
        is_stored = checkpoint.label in stored_labels(files)
        analyses = _analyses_behind(step, self._part)
        return ModelStep(slot, key, analyses, rows, state_of_store(files), is_stored, self._is_relabelled)

    def _is_relabelled(self) -> bool:
        """Tell whether the corpus's store has other texts or labels than the study's files give."""
        files = Files(self._store)
        if state_of_store(files) is None:
            return False
        stored = read_manifest(files).read(files.read_table)
        corpus = self._part.corpus
        has_other_texts = (len(stored.texts), len(stored.words)) != (len(corpus.texts), len(corpus.words))
        return has_other_texts or with_annotations_of(corpus, stored, announce=False) is not corpus

    def _is_done(self, step: Step | None, checkpoint: _Checkpoint) -> bool:
        """Tell whether the journal has this step as done. Extraction alone also needs its model to be stored still."""
        model_step = self.model_step(step, checkpoint)
        if step is None and not model_step.is_stored:
            return False
        return self._journal.is_done(model_step)


def _run_causal(analysis: str, checkpoint: _Checkpoint, corpus: str, out: Path, arguments: dict[str, Any]) -> None:
    """Run `patch` or `intervene` on one checkpoint. These load the model, and read no store."""
    settings = checkpoint.subject.settings
    model_settings = {name: value for name, value in settings.items() if name in ModelSettings.names()}
    if analysis == "patch":
        patch(checkpoint.subject.model, out=out, **model_settings, **arguments)
    else:
        # The saved probe has the model's other settings.
        loading = {name: model_settings[name] for name in ("max_memory", "trust_remote_code") if name in model_settings}
        intervene_with_saved(out, model=checkpoint.label, corpus=corpus, **loading, **arguments)


def _checkpoints_of(step: Step | None, checkpoints: Sequence[_Checkpoint]) -> list[_Checkpoint]:
    """Return the checkpoints that a step applies to: those of the models that it names, or else all."""
    if step is None or step.models is None:
        return list(checkpoints)
    return [checkpoint for checkpoint in checkpoints if checkpoint.subject.name in step.models]


def _is_comparison(step: Step | None) -> bool:
    return step is not None and step.analysis == "compare"


def _analyses_behind(step: Step | None, part: CorpusStudy) -> list[str]:
    """Name a step's analysis, and then those whose probes or erasers it may use."""
    if step is None:
        return []
    if step.analysis != "intervene":
        return [step.analysis]
    used = {other.analysis for other in part.steps} & {"probe", "erase"}
    return [step.analysis, *sorted(used)]


def _causal_inputs(step: Step | None, part: CorpusStudy) -> list[Any]:
    """Return what else a causal step depends on: its data files' checksums, and the steps whose probes it may use."""
    if step is None or step.analysis not in CAUSAL:
        return []
    checksums = [checksum(path.read_bytes()) for _, path in find_sources(step.arguments["data"], None)]
    earlier_steps = [other for other in part.steps if other.analysis not in CAUSAL]
    return [checksums, earlier_steps]


def _other_stores(step: Step | None) -> list[Any]:
    """Return the state of each store that a step tests or calibrates on, since it may be replaced between runs."""
    if step is None:
        return []
    locations: list[str] = []
    for key in ("test", "calibrate"):
        value = step.arguments.get(key, [])
        locations += [value] if isinstance(value, str) else value
    states = []
    for location in locations:
        with suppress(ActstoreError):  # it may be the name of a split, and not of a store
            source = source_of(location)
            manifest = source.manifest()
            digests = [source.value_digests(source.plan(label)) for label in source.labels()]
            states.append([manifest, *digests])
    return states
