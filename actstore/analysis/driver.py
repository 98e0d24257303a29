"""Runs any analysis: gives its results their run, skips or copies those that hold, and computes the rest."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from actstore.analysis.base import Analysis, Output, PlannedResult, ResultTables, SavedArrays
from actstore.compute.cluster import Cluster, open_cluster, this_process
from actstore.compute.jobs import run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import notify, without_repeated_notices
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Ledger, Receipt, result_key
from actstore.results.receipts import issue
from actstore.results.saved import load_arrays, save_arrays
from actstore.results.view import Results, rows_at
from actstore.store.io.files import Location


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
        self._analysis = analysis
        self._folder = folder
        self._own_tables = ResultTables(analysis.table, analysis.detail_tables)
        self._ledgers: dict[str, Sequence[PlannedResult]] = {}  # by name, the results that each has taken

    def run(self) -> Results:
        analysis = self._analysis
        folder = self._folder
        wanted = analysis.wanted()
        own = [result for result in wanted if not result.tables]  # the others, such as baselines, stand beside these
        folder.merge()
        folder.restore_summary()
        with folder.merging_afterwards():
            found_in: dict[PlannedResult, str] = {}
            for together in _grouped(wanted, lambda result: result.grounds.settings.name).values():
                found_in |= self._claim(together)
            folder.mark_superseded([analysis.table, *analysis.detail_tables, *analysis.further_tables])
            n_found = sum(result in found_in for result in own)
            if n_found:
                count = f"{n_found:,} of {len(own):,}"
                notify(f"{count} results are already in {folder.path}, and are not computed again.")
            analysis.prepare(folder, wanted)
            moving = [result for result, run in found_in.items() if run != result.run]
            for results in _grouped(moving, lambda result: (found_in[result], result.run, result.tables)).values():
                self._copy(found_in[results[0]], results)
            missing = [result for result in wanted if result not in found_in]
            pa.default_memory_pool().release_unused()  # Arrow otherwise keeps what reading and writing the tables took
            for results in _grouped(missing, lambda result: (result.library, result.runs_here)).values():
                self._compute(results)
        for name, taken in self._ledgers.items():
            self._finish(name, taken)
        by_run = _grouped(own, lambda result: result.run)
        outcome = Results(folder, {run: _places(results) for run, results in by_run.items()}, analysis.baselines)
        analysis.remark_on(outcome)
        return outcome

    def _claim(self, wanted: Sequence[PlannedResult]) -> dict[PlannedResult, str]:
        """Give results with the same settings one run. Returns the run that already holds each, where one does."""
        folder = self._folder
        settings = wanted[0].grounds.settings
        settings = replace(settings, notes={**settings.notes, "table": self._analysis.table})
        inputs = {result.slot: self._inputs_of(result) for result in wanted}
        seen: dict[str, str] = {}
        parts: dict[str, str] = {}
        for result in wanted:
            seen |= result.grounds.other_inputs | inputs[result.slot]
            parts |= result.grounds.question.parts
        question = replace(wanted[0].grounds.question, parts=parts)
        # Confirming reads activations, so it is done before the lock is taken.
        confirmed = self._confirmed(wanted, folder.runs.ledger_for(settings, question, seen)[1])
        with folder.lock:
            folder.runs.record_lost_tables()
            settings, ledger = folder.runs.ledger_for(settings, question, seen)
            finished = self._finished(wanted)
            for run in confirmed.keys() & ledger.inputs.keys():
                ledger.record(run, {slot: inputs[slot] for slot in confirmed[run] if ledger.agrees(run, inputs[slot])})
            run = ledger.choose_run(inputs, seen, finished) or folder.runs.new_run(settings, ledger)
            ledger.record(run, inputs)
            ledger.make_current(run, inputs, seen)
            question.record_in(ledger)
            models = {label: model for result in wanted for label, model in result.grounds.models.items()}
            tasks = {name: examples for result in wanted for name, examples in result.grounds.tasks.items()}
            folder.runs.save(settings, ledger, run, models=models, tasks=tasks)
        self._ledgers[settings.name] = wanted
        found_in = {}
        for result in wanted:
            slot = result.slot
            result.run = run
            result.is_lost = slot in ledger.lost.get(run, ())
            key = result_key(inputs[slot])
            holders = [holder for holder in (run, *ledger.inputs) if ledger.holds(holder, slot, key, finished)]
            if holders:
                found_in[result] = holders[0]
        return found_in

    def _confirmed(self, wanted: Sequence[PlannedResult], ledger: Ledger) -> dict[str, list[str]]:
        """By run, the slots whose results have no key on record but can be shown to be the wanted ones."""
        confirmed = defaultdict(list)
        finished = self._finished(wanted) if ledger.inputs else set()
        for run in ledger.inputs:
            for result in wanted:
                is_unknown = (run, result.slot) in finished and ledger.key(run, result.slot) is None
                if (
                    is_unknown
                    and ledger.agrees(run, self._inputs_of(result))
                    and self._analysis.confirms(self._folder, result, run)
                ):
                    confirmed[run].append(result.slot)
        return confirmed

    def _finish(self, name: str, wanted: Sequence[PlannedResult]) -> None:
        """Record in a ledger that its results are whole, and issue their receipts."""
        runs = self._folder.runs
        details = {table for result in wanted for table in self._tables_of(result).details}
        written = [table for table in (*details, *self._analysis.shared_tables) if runs.has_table(table)]
        with self._folder.lock:
            ledger = runs.ledger(name)
            if ledger:
                ledger.mark_whole(wanted[0].run, {result.slot for result in wanted}, written)
                runs.save_ledger(name, ledger)
        for tables, results in _grouped(wanted, self._tables_of).items():
            issue(Receipt(name, tables.main, {result.slot: result_key(self._inputs_of(result)) for result in results}))

    def _inputs_of(self, result: PlannedResult) -> dict[str, str]:
        return result.grounds.inputs | {"method": str(self._analysis.revision)}

    def _tables_of(self, result: PlannedResult) -> ResultTables:
        return result.tables or self._own_tables

    def _finished(self, wanted: Sequence[PlannedResult]) -> set[tuple[str, str]]:
        each_head = wanted[0].grounds.settings.each_head
        names = {self._tables_of(result).main for result in wanted}
        return {place for name in names for place in self._folder.finished(name, each_head)}

    def _copy(self, source: str, wanted: Sequence[PlannedResult]) -> None:
        """From an earlier run into the one that now has their slots, so that a call's results stay together."""
        folder, run, output = self._folder, wanted[0].run, Output()
        tables = self._tables_of(wanted[0])
        for name in (*tables.details, tables.main):
            if len(rows := rows_at(folder.read(name, {"run": [source]}), _places(wanted))):
                output.tables[name].append(rows.assign(run=run))
        for key in (key for result in wanted for key in result.keys):
            old_paths = self._analysis.saved_files({**key, "run": source})
            for old, new in zip(old_paths, self._analysis.saved_files(key), strict=True):
                if (folder.path / old).with_suffix(".json").exists():
                    arrays, description = load_arrays(folder.path / old)
                    self._record(Output(files=[SavedArrays(new, arrays, {**description, "run": run})]))
        self._record(output)

    def _compute(self, missing: Sequence[PlannedResult]) -> None:
        analysis = self._analysis
        with _cluster_for(analysis, missing[0]) as cluster:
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


def _cluster_for(analysis: Analysis, wanted: PlannedResult) -> AbstractContextManager[Cluster]:
    if analysis.has_cluster:
        return nullcontext(Cluster(None, None))
    return this_process() if wanted.runs_here else open_cluster(analysis.settings, wanted.library)


def _grouped(
    wanted: Iterable[PlannedResult], key: Callable[[PlannedResult], Hashable]
) -> dict[Any, list[PlannedResult]]:
    groups = defaultdict(list)
    for result in wanted:
        groups[key(result)].append(result)
    return groups


def _places(wanted: Sequence[PlannedResult]) -> pd.DataFrame:
    return pd.DataFrame([place for result in wanted for place in result.places])
