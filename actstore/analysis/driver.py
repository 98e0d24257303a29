"""Runs any analysis: gives its results their run, skips or copies those that hold, and computes the rest."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from actstore.analysis.base import Analysis, Output, SavedArrays, Wanted
from actstore.compute.cluster import Cluster, open_cluster, this_process
from actstore.compute.jobs import run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import notify, without_repeated_notices
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import result_key, slots_of
from actstore.results.saved import load_arrays, save_arrays
from actstore.results.view import Results, rows_at
from actstore.store.files import Location


def run_analysis(analysis: Callable[[], Analysis], out: Location | None) -> Results:
    """The results are this call's own, and what they would be in an empty folder."""
    with without_repeated_notices():
        return _Driver(analysis(), ResultsFolder(out)).run()


def analyse_store(kind: Any, store: Store | Location, out: Location | None, **settings: Any) -> Results:
    """Run an analysis whose class takes a store's source and its own settings."""
    checked = kind.settings_type(**settings)
    return run_analysis(lambda: kind(source_of(store), checked), out)


class _Driver:
    def __init__(self, analysis: Analysis, folder: ResultsFolder) -> None:
        self._analysis, self._folder = analysis, folder
        self._tables = (*analysis.detail_tables, analysis.table)

    def run(self) -> Results:
        analysis, folder, wanted = self._analysis, self._folder, self._analysis.wanted()
        folder.merge()
        with folder.merging_afterwards():
            found_in: dict[Wanted, str] = {}
            for together in _grouped(wanted, lambda result: result.grounds.settings.name).values():
                found_in |= self._claim(together)
            folder.mark_superseded(self._tables)
            if found_in:
                count = f"{len(found_in):,} of {len(wanted):,}"
                notify(f"{count} results are already in {folder.path}, and are not computed again.")
            analysis.prepare(folder, wanted)
            moving = [result for result, run in found_in.items() if run != result.run]
            for (source, _), results in _grouped(moving, lambda result: (found_in[result], result.run)).items():
                self._copy(source, results)
            missing = [result for result in wanted if result not in found_in]
            pa.default_memory_pool().release_unused()  # Arrow otherwise keeps what reading and writing the tables took
            for library, results in _grouped(missing, lambda result: result.library).items():
                self._compute(library, results)
        by_run = _grouped(wanted, lambda result: result.run)
        outcome = Results(folder, {run: _places(results) for run, results in by_run.items()}, analysis.baselines)
        analysis.remark_on(outcome)
        return outcome

    def _claim(self, wanted: Sequence[Wanted]) -> dict[Wanted, str]:
        """Give results with the same settings one run. Returns the run that already holds each, where one does."""
        folder, settings = self._folder, wanted[0].grounds.settings
        settings = replace(settings, notes={**settings.notes, "table": self._analysis.table})
        method = {"method": str(self._analysis.revision)}
        inputs = {result.slot: result.grounds.inputs | method for result in wanted}
        seen = dict(method)
        for result in wanted:
            seen |= result.grounds.also_seen | result.grounds.inputs
        confirmed = self._confirmed(wanted)  # which reads activations, so before the lock is taken
        with folder.lock:
            ledger, finished = folder.runs.ledger(settings), self._finished(settings.each_head)
            for run, slots in confirmed.items():
                ledger.record(run, {slot: inputs[slot] for slot in slots if ledger.agrees(run, inputs[slot])})
            run = ledger.choose_run(inputs, seen, finished) or folder.runs.new_run(settings, ledger)
            ledger.record(run, inputs)
            ledger.make_current(run, inputs, seen)
            models = {label: model for result in wanted for label, model in result.grounds.models.items()}
            tasks = {name: examples for result in wanted for name, examples in result.grounds.tasks.items()}
            folder.runs.save(settings, ledger, run, models=models, tasks=tasks)
        found_in = {}
        for result in wanted:
            result.run, slot = run, result.slot
            holders = [holder for holder in (run, *ledger.inputs) if (holder, slot) in finished]
            if holders := [holder for holder in holders if ledger.key(holder, slot) == result_key(inputs[slot])]:
                found_in[result] = holders[0]
        return found_in

    def _confirmed(self, wanted: Sequence[Wanted]) -> dict[str, list[str]]:
        """By run, the slots whose results have no key on record but can be shown to be the wanted ones."""
        settings = wanted[0].grounds.settings
        ledger, confirmed = self._folder.runs.ledger(settings), defaultdict(list)
        finished = self._finished(settings.each_head) if ledger.inputs else set()
        for run in ledger.inputs:
            for result in wanted:
                is_unknown = (run, result.slot) in finished and ledger.key(run, result.slot) is None
                if (
                    is_unknown
                    and ledger.agrees(run, result.grounds.inputs)
                    and self._analysis.confirms(self._folder, result, run)
                ):
                    confirmed[run].append(result.slot)
        return confirmed

    def _finished(self, each_head: bool) -> set[tuple[str, str]]:
        rows = self._folder.read(self._analysis.table)
        return set(zip(rows["run"], slots_of(rows, each_head), strict=True))

    def _copy(self, source: str, wanted: Sequence[Wanted]) -> None:
        """From an earlier run into the one that now has their slots, so that a call's results stay together."""
        folder, run, output = self._folder, wanted[0].run, Output()
        for name in self._tables:
            if len(rows := rows_at(folder.read(name, {"run": [source]}), _places(wanted))):
                output.tables[name].append(rows.assign(run=run))
        for key in (key for result in wanted for key in result.keys):
            old_paths = self._analysis.saved_files({**key, "run": source})
            for old, new in zip(old_paths, self._analysis.saved_files(key), strict=True):
                if (folder.path / old).with_suffix(".json").exists():
                    arrays, description = load_arrays(folder.path / old)
                    self._record(Output(files=[SavedArrays(new, arrays, {**description, "run": run})]))
        self._record(output)

    def _compute(self, library: str | None, missing: Sequence[Wanted]) -> None:
        analysis = self._analysis
        with _cluster_for(analysis, library) as cluster:
            for source in analysis.sources:
                cluster.require_on_workers(source.presence_check(), source.location)
            jobs, recorders = zip(*analysis.jobs(missing, cluster), strict=True)
            with progress_bar(analysis.title, len(jobs), "jobs") as bar:

                def receive(index: int, result: Any) -> None:
                    self._record(recorders[index](result))
                    bar.update()

                run_jobs(cluster, jobs, receive)

    def _record(self, output: Output) -> None:
        """Files first, since it is the rows that say a result is done."""
        for path, arrays, description in output.files:
            with self._folder.lock:
                save_arrays(self._folder.path / path, arrays, description)
        if output.tables:
            self._folder.add(**{name: pd.concat(pieces, ignore_index=True) for name, pieces in output.tables.items()})


def _cluster_for(analysis: Analysis, library: str | None) -> AbstractContextManager[Cluster]:
    if analysis.has_cluster:
        return nullcontext(Cluster(None, None))
    return this_process() if analysis.runs_here else open_cluster(analysis.settings, library)


def _grouped(wanted: Iterable[Wanted], key: Callable[[Wanted], Hashable]) -> dict[Any, list[Wanted]]:
    groups = defaultdict(list)
    for result in wanted:
        groups[key(result)].append(result)
    return groups


def _places(wanted: Sequence[Wanted]) -> pd.DataFrame:
    return pd.DataFrame([place for result in wanted for place in result.places])
