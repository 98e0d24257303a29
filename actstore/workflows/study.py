"""Runs a study: each corpus through each model and analysis, skipping what an earlier run finished."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from actstore.compute.placement import Placement
from actstore.corpus.tables import digest_of
from actstore.extract.estimate import Estimate
from actstore.extract.run import estimate_extraction, extract_activations
from actstore.messages import ActstoreError, format_bytes, notify
from actstore.models.checkpoints import find_checkpoints
from actstore.models.names import stored_label
from actstore.probes import compare, fit_pca, fit_probes, steer
from actstore.results.folder import REPORT, ResultsFolder
from actstore.store.durable import write_durably
from actstore.store.files import Files, Location
from actstore.store.plan import stored_labels
from actstore.store.writer import remove_model
from actstore.workflows.analogies import rank_analogies
from actstore.workflows.study_file import Part, Step, Study, Subject, read_study

_ANALYSES: dict[str, Callable[..., object]] = {"probe": fit_probes, "pca": fit_pca, "compare": compare, "steer": steer}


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
            downloads = {own.labels[0]: own.download_bytes for own in self.costs.values()}
            lines.append(f"In all: {replace(total, download_bytes=sum(downloads.values()))}.")
            largest = format_bytes(max(own.disk_bytes for own in self.costs.values()))
            lines += [
                f"Activations are dropped once analysed, so at most {largest} is stored at once."
            ] * self.drops_activations
        lines += [f"FAILED {failure}" for failure in self.failures]
        lines += ["Nothing to do: the study is complete."] * (not lines and not self.steps_run)
        return "\n".join(lines + [f"Report: {self.report}"] * bool(self.report))


@dataclass(frozen=True)
class _Checkpoint:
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
    return _Runner(read_study(Path(file)), Path(out or Path(file).stem), dry_run, placement).run()


class _Runner:
    def __init__(self, study: Study, folder: Path, dry_run: bool, placement: dict[str, Any]) -> None:
        self._study, self._folder, self._dry_run, self._placement = study, folder, dry_run, placement
        self._results = ResultsFolder(folder / "results")
        self._outcome = StudyOutcome(drops_activations=study.drop_activations)
        # Kept among the results, since dropped activations can no longer show what was done with them.
        self._journal = self._results.path / "study.json"
        self._done = set(json.loads(self._journal.read_bytes())) if self._journal.exists() else set()

    def run(self) -> StudyOutcome:
        for part in self._study.parts:
            checkpoints = [own for subject in part.subjects for own in self._checkpoints(subject, part.corpus.name)]
            if len({own.label for own in checkpoints}) < len(checkpoints):
                raise ActstoreError(
                    f"Two models of the corpus {part.corpus.name} have the same label. Give one a `name`."
                )
            for together in [[own] for own in checkpoints] if self._study.drop_activations else [checkpoints]:
                self._run_part(part, together)
        for own in (own for subject in self._study.analogies for own in self._checkpoints(subject, "analogies")):
            if (key := _key("analogies", own)) not in self._done and not self._dry_run:
                with self._noting_failure(f"analogies, {own.label}"):
                    rank_analogies(own.subject.model, out=self._results.path, **own.subject.settings)
                    self._finish([key])
        if self._results.exists and not self._dry_run:
            self._outcome.report = self._results.path / REPORT
            if self._report_key() not in self._done or not self._outcome.report.exists():
                from actstore.report import write_report

                write_report(self._results.path, full=True)
                self._finish([self._report_key()], steps=0)
        return self._outcome

    def _report_key(self) -> str:
        return "report " + _key(sorted(key for key in self._done if not key.startswith("report")))

    def _checkpoints(self, subject: Subject, place: str) -> list[_Checkpoint]:
        found, settings = [], subject.settings
        with self._noting_failure(f"{place}, {subject.name}"):
            for own in find_checkpoints(subject.model, settings.get("revisions")):
                alone = replace(subject, settings={**settings, "revisions": [own.revision] if own.revision else None})
                label = stored_label(
                    subject.model, settings.get("name"), own.revision, bool(settings.get("random_init"))
                )
                found.append(_Checkpoint(alone, label, own.stamp))
        return found

    def _run_part(self, part: Part, checkpoints: Sequence[_Checkpoint]) -> None:
        corpus, store = part.corpus, self._folder / "stores" / f"{part.corpus.name}.zarr"
        annotations = digest_of(
            *(table[name] for table in (corpus.texts, corpus.words, *corpus.spans.values()) for name in table)
        )

        def key(step: Step | None, own: _Checkpoint) -> str:
            partners = (
                [other.label for other in _takers(step, checkpoints)] if step and step.analysis == "compare" else []
            )
            return _key(corpus.name, annotations, step and (step.analysis, step.arguments), partners, own)

        steps: list[Step | None] = [*part.steps] or [None]  # a corpus with no analysis is only extracted
        to_do = [
            (step, [own for own in _takers(step, checkpoints) if key(step, own) not in self._done]) for step in steps
        ]
        stored = [
            own for own in checkpoints if any(own in takers for _, takers in to_do) and self._extract(part, own, store)
        ]
        for step, takers in to_do:
            if ready := [own for own in takers if own in stored]:
                with self._noting_failure(
                    f"{corpus.name}, {step and step.analysis} on {', '.join(own.label for own in ready)}"
                ):
                    if step:
                        notify(f"Study: {corpus.name}, {step.analysis} on {', '.join(own.label for own in ready)}.")
                        arguments = {**step.arguments, **self._placement, "model": [own.label for own in ready]}
                        _ANALYSES[step.analysis](store, out=self._results.path, **arguments)
                    self._finish(
                        [
                            key(step, own)
                            for own in ready
                            if len(ready) == len(takers) or not step or step.analysis != "compare"
                        ]
                    )
        for own in checkpoints if self._study.drop_activations and part.steps and not self._dry_run else ():
            is_analysed = all(key(step, own) in self._done for step in steps if _takers(step, [own]))
            if is_analysed and own.label in stored_labels(Files(store)):
                remove_model(store, own.label)

    def _extract(self, part: Part, own: _Checkpoint, store: Path) -> bool:
        """Whether its activations are now stored."""
        name, arguments = f"{part.corpus.name}, {own.label}", {**own.subject.settings, **self._placement}
        with self._noting_failure(name):
            if self._dry_run:
                self._outcome.costs[name] = estimate_extraction(own.subject.model, part.corpus, store, **arguments)
                return False
            notify(f"Study: {name}.")
            extract_activations(own.subject.model, part.corpus, store, **arguments)
            return True
        return False

    def _finish(self, keys: list[str], steps: int = 1) -> None:
        self._done.update(keys)
        self._outcome.steps_run += steps
        write_durably(self._journal, [json.dumps(sorted(self._done), indent=1).encode()])

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ActstoreError, RuntimeError, MemoryError) as error:  # PyTorch raises the last two
            self._outcome.failures.append(f"{what}: {error}")
            notify(f"Study: going on without {self._outcome.failures[-1]}")


def _takers(step: Step | None, checkpoints: Sequence[_Checkpoint]) -> list[_Checkpoint]:
    return [own for own in checkpoints if step is None or step.models is None or own.subject.name in step.models]


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=vars).encode()).hexdigest()[:24]
