"""Runs a study: each corpus through each model and analysis, skipping what an earlier run finished."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
from actstore.registry import analyse
from actstore.results.folder import REPORT, ResultsFolder
from actstore.results.ledger import Receipt
from actstore.results.receipts import collecting_receipts
from actstore.store.activations.plan import stored_labels
from actstore.store.io.files import Files, Location
from actstore.store.writer import remove_model
from actstore.workflows.analogies import rank_analogies
from actstore.workflows.journal import Journal, Milestone, key_of
from actstore.workflows.study_file import CAUSAL, CorpusStudy, Step, Study, Subject, read_study


@dataclass
class StudyOutcome:
    """What `run_study` did. Printing it gives a summary."""

    report: Path | None = None
    """The page, once there are results."""
    steps_run: int = 0
    """How many analyses were not already done."""
    costs: dict[str, Estimate] = field(default_factory=dict)
    """Of a dry run: each extraction that is still to do."""
    failures: list[str] = field(default_factory=list)
    """A line for each model or analysis that failed."""
    drops_activations: bool = False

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
class _Revision:
    subject: Subject  # with no revision but its own
    label: str
    stamp: str


def run_study(file: Location, out: Location | None = None, *, dry_run: bool = False, **placement: Any) -> StudyOutcome:
    """Run a study's file. A model or analysis that fails is listed in the outcome, and the rest go on.

    Args:
        file: The study, in TOML.
        out: The folder for its stores and results. Default: one named after the file, in the current folder.
        dry_run: Only check the study and work out its cost.
        **placement: `workers`, `gpus` or `scheduler`.
    """
    Placement(**placement)
    return _StudyRun(read_study(Path(file)), Path(out or Path(file).stem), dry_run, placement).run()


class _StudyRun:
    def __init__(self, study: Study, folder: Path, dry_run: bool, placement: dict[str, Any]) -> None:
        self._study, self._folder, self._dry_run, self._placement = study, folder, dry_run, placement
        self._results = ResultsFolder(folder / "results")
        self._outcome = StudyOutcome(drops_activations=study.drop_activations)
        self._journal = Journal(self._results)

    def run(self) -> StudyOutcome:
        for part in self._study.parts:
            name = part.corpus.name
            checkpoints = [checkpoint for subject in part.subjects for checkpoint in self._checkpoints(subject, name)]
            if len({checkpoint.label for checkpoint in checkpoints}) < len(checkpoints):
                raise ActstoreError(f"Two models of the corpus {name} have the same label. Give one a `name`.")
            for together in [[one] for one in checkpoints] if self._study.drop_activations else [checkpoints]:
                self._run_corpus(part, together)
        for subject in self._study.analogies:
            for checkpoint in self._checkpoints(subject, "analogies"):
                self._run_analogies(checkpoint)
        if self._results.exists and not self._dry_run:
            self._outcome.report = self._results.path / REPORT
            self._results.restore_summary()
            report = Milestone("report", self._journal.state)
            if self._outcome.steps_run or not self._journal.has(report) or not self._outcome.report.exists():
                from actstore.report import write_report

                write_report(self._results.path, full=True)
                self._journal.add([report])
        return self._outcome

    def _checkpoints(self, subject: Subject, place: str) -> list[_Revision]:
        found, settings = [], subject.settings
        with self._noting_failure(f"{place}, {subject.name}"):
            name, adapter, is_random = settings.get("name"), settings.get("adapter"), bool(settings.get("random_init"))
            for saved in find_checkpoints(subject.model, settings.get("revisions"), adapter):
                revisions = [saved.revision] if saved.revision else None
                alone = replace(subject, settings={**settings, "revisions": revisions})
                label = stored_label(subject.model, name, saved.revision, is_random, adapter)
                found.append(_Revision(alone, label, saved.stamp))
        return found

    def _run_analogies(self, checkpoint: _Revision) -> None:
        slot = key_of("analogies", checkpoint.label)
        milestone = Milestone(slot, key_of("analogies", checkpoint), ["analogies"], {"model": [checkpoint.label]})
        if not self._journal.has(milestone) and not self._dry_run:
            with self._noting_failure(f"analogies, {checkpoint.label}"), collecting_receipts() as receipts:
                rank_analogies(checkpoint.subject.model, out=self._results.path, **checkpoint.subject.settings)
                self._finish([milestone], receipts)

    def _run_corpus(self, part: CorpusStudy, checkpoints: Sequence[_Revision]) -> None:
        corpus, store = part.corpus, self._folder / "stores" / f"{part.corpus.name}.zarr"
        tables = corpus.texts, corpus.words, *corpus.spans.values()
        annotations = digest_of(*(table[name] for table in tables for name in table))

        def milestone(step: Step | None, checkpoint: _Revision) -> Milestone:
            asked = step and (step.analysis, step.arguments)
            partners = [other.label for other in _takers(step, checkpoints)] if _compares(step) else []
            key = key_of(
                corpus.name, annotations, asked, partners, checkpoint, *_other_stores(step), *_causal_inputs(step, part)
            )
            rows = {"model": [checkpoint.label]}
            if step and step.analysis not in CAUSAL:  # whose rows are named for their prompts
                rows["corpus"] = [corpus.name]
            return Milestone(key_of(corpus.name, asked, checkpoint.label), key, _analyses_behind(step, part), rows)

        def is_done(step: Step | None, checkpoint: _Revision) -> bool:
            if step is None and checkpoint.label not in stored_labels(Files(store)):
                return False
            return self._journal.has(milestone(step, checkpoint))

        def lacking(step: Step | None) -> list[_Revision]:
            takers = _takers(step, checkpoints)
            undone = [checkpoint for checkpoint in takers if not is_done(step, checkpoint)]
            return takers if undone and _compares(step) else undone

        steps: list[Step | None] = [*part.steps] or [None]  # a corpus with no analysis is only extracted
        to_do = [(step, lacking(step)) for step in steps]
        needed = [checkpoint for checkpoint in checkpoints if any(checkpoint in takers for _, takers in to_do)]
        stored = [checkpoint for checkpoint in needed if self._extract(part, checkpoint, store)]
        for step, takers in to_do:
            ready = [checkpoint for checkpoint in takers if checkpoint in stored]
            with collecting_receipts() as receipts:
                went_well = bool(ready) and self._analyse(corpus.name, step, ready, store)
            if ready:
                self._journal.look_again()
            if went_well:
                is_whole = len(ready) == len(takers) or not _compares(step)
                self._finish([milestone(step, checkpoint) for checkpoint in ready] if is_whole else [], receipts)
        if self._study.drop_activations and part.steps and not self._dry_run:
            for checkpoint in checkpoints:
                if not any(checkpoint in lacking(step) for step in steps) and checkpoint.label in stored_labels(
                    Files(store)
                ):
                    remove_model(store, checkpoint.label)

    def _extract(self, part: CorpusStudy, checkpoint: _Revision, store: Path) -> bool:
        """Whether its activations are now stored."""
        name, model = f"{part.corpus.name}, {checkpoint.label}", checkpoint.subject.model
        arguments = {**checkpoint.subject.settings, **self._placement}
        with self._noting_failure(name):
            if self._dry_run:
                self._outcome.costs[name] = estimate_extraction(model, part.corpus, store, **arguments)
                return False
            notify(f"Study: {name}.")
            extract_activations(model, part.corpus, store, **arguments)
            return True
        return False

    def _analyse(self, corpus: str, step: Step | None, checkpoints: Sequence[_Revision], store: Path) -> bool:
        """Whether it went well."""
        if step is None:
            return True
        labels = [checkpoint.label for checkpoint in checkpoints]
        name = f"{corpus}, {step.analysis} on {', '.join(labels)}"
        with self._noting_failure(name):
            notify(f"Study: {name}.")
            arguments, out = {**step.arguments, **self._placement}, self._results.path
            if step.analysis not in CAUSAL:
                analyse(step.analysis, store, out, **arguments, model=labels)
            for checkpoint in checkpoints if step.analysis in CAUSAL else ():
                _run_causal(step.analysis, checkpoint, corpus, out, arguments)
            return True
        return False

    def _finish(self, milestones: list[Milestone], receipts: Sequence[Receipt]) -> None:
        self._journal.add(milestones, receipts)
        self._outcome.steps_run += 1

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ActstoreError, RuntimeError, MemoryError) as error:  # PyTorch raises the last two
            self._outcome.failures.append(f"{what}: {error}")
            notify(f"Study: going on without {self._outcome.failures[-1]}")


def _run_causal(analysis: str, checkpoint: _Revision, corpus: str, out: Path, arguments: dict[str, Any]) -> None:
    of_model = {name: value for name, value in checkpoint.subject.settings.items() if name in ModelSettings.names()}
    if analysis == "patch":
        patch(checkpoint.subject.model, out=out, **of_model, **arguments)
    else:
        loading = {name: of_model[name] for name in ("max_memory", "trust_remote_code") if name in of_model}
        intervene_with_saved(out, model=checkpoint.label, corpus=corpus, **loading, **arguments)


def _takers(step: Step | None, checkpoints: Sequence[_Revision]) -> list[_Revision]:
    if step is None or step.models is None:
        return list(checkpoints)
    return [checkpoint for checkpoint in checkpoints if checkpoint.subject.name in step.models]


def _compares(step: Step | None) -> bool:
    return step is not None and step.analysis == "compare"


def _analyses_behind(step: Step | None, part: CorpusStudy) -> list[str]:
    """Name a step's analysis, and then those whose probes or erasers it may use."""
    if step is None:
        return []
    used = {other.analysis for other in part.steps} & {"probe", "erase"} if step.analysis == "intervene" else set()
    return [step.analysis, *sorted(used)]


def _causal_inputs(step: Step | None, part: CorpusStudy) -> list[Any]:
    """Its data files as they are now, and the steps whose probes it may use."""
    if step is None or step.analysis not in CAUSAL:
        return []
    files = [path for _, path in find_sources(step.arguments["data"], None)]
    return [
        [checksum(path.read_bytes()) for path in files],
        [other for other in part.steps if other.analysis not in CAUSAL],
    ]


def _other_stores(step: Step | None) -> list[Any]:
    """The state of each store that a step tests or calibrates on. They lie outside the study, and may be replaced."""
    arguments, states = step.arguments if step else {}, []
    named = [arguments.get(key, []) for key in ("test", "calibrate")]
    for location in (name for names in named for name in ([names] if isinstance(names, str) else names)):
        with suppress(ActstoreError):  # the name of a split
            source = source_of(location)
            states.append([source.manifest(), *(source.value_digests(source.plan(label)) for label in source.labels())])
    return states
