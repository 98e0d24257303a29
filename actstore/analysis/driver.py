"""Runs any analysis into a results folder.

It gives each planned result a run. A result that this run already has is skipped, one that an earlier run has is
copied, and the rest are computed. `results/ledger.py` explains the ledgers, slots and inputs that decide this.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult, ResultTables, SavedArrays
from actstore.analysis.sharing import join_by_layer
from actstore.analysis.writing import OutputWriter, write_outputs
from actstore.compute.cluster import Cluster, open_cluster, this_process
from actstore.compute.jobs import run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import notify, without_repeated_notices
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Ledger, Receipt, result_key
from actstore.results.receipts import collecting_receipts, issue_receipt
from actstore.results.saved import load_arrays
from actstore.results.view import Results, rows_at
from actstore.store.io.files import Location


def run_analysis(make_analysis: Callable[[], Analysis], out: Location | None) -> Results:
    """Make an analysis, and run it into the folder `out`, or into a temporary one.

    Return only this call's results, which are the same as they would be in an empty folder.
    """
    return run_analyses([make_analysis], out)


def run_analyses(makers: Sequence[Callable[[], Analysis]], out: Location | None) -> Results:
    """Run the analyses that one call asks for, as `run_analysis` runs one, and return the results of them all."""
    with without_repeated_notices():
        analyses = [make_analysis() for make_analysis in makers]
        folder = ResultsFolder(out)
        drivers = [_Driver(analysis, folder) for analysis in analyses]
        _bring_into_folder(drivers)
        places_by_run: dict[str, pd.DataFrame] = {}
        for driver in drivers:
            places_by_run |= driver.finish()
        return Results(folder, places_by_run, [name for analysis in analyses for name in analysis.baselines])


def run_together(analyses: Sequence[Analysis], out: Location) -> list[list[Receipt]]:
    """Run several analyses that have the same placement, with one reading of each layer. Return each one's receipts."""
    with without_repeated_notices():
        folder = ResultsFolder(out)
        drivers = [_Driver(analysis, folder) for analysis in analyses]
        _bring_into_folder(drivers)
        receipts_by_analysis = []
        for driver in drivers:
            with collecting_receipts() as receipts:
                driver.finish()
            receipts_by_analysis.append(receipts)
        return receipts_by_analysis


def analyse_store(analysis_type: Any, store: Store | Location, out: Location | None, **settings: Any) -> Results:
    """Run an analysis whose class takes a store's source and its own settings."""
    checked_settings = analysis_type.settings_type(**settings)
    return run_analysis(lambda: analysis_type(source_of(store), checked_settings), out)


class _Driver:
    """Runs one call of an analysis."""

    def __init__(self, analysis: Analysis, folder: ResultsFolder) -> None:
        self.analysis = analysis
        self.folder = folder
        self._default_tables = ResultTables(analysis.table, analysis.detail_tables)
        self._results_by_ledger: dict[str, Sequence[PlannedResult]] = {}
        self._planned = analysis.planned_results()
        # Results with tables of their own, such as baselines, are neither counted nor shown in their own right.
        self._main_results = [result for result in self._planned if not result.tables]

    def start(self) -> list[PlannedResult]:
        """Give every planned result its run, copy those that an earlier run has, and return those that are missing."""
        analysis = self.analysis
        folder = self.folder
        planned = self._planned
        folder.merge()
        folder.restore_summary()
        found_in: dict[PlannedResult, str] = {}  # for each result that the folder already has, the run that has it
        for same_settings in _group_by(planned, lambda result: result.cache_key.settings.name).values():
            found_in |= self._assign_run(same_settings)
        folder.mark_superseded([analysis.table, *analysis.detail_tables, *analysis.further_tables])
        n_found = sum(result in found_in for result in self._main_results)
        if n_found:
            count = f"{n_found:,} of {len(self._main_results):,}"
            notify(f"{count} results are already in {folder.path}, and are not computed again.")
        analysis.prepare(folder, planned)

        to_copy = [result for result, run in found_in.items() if run != result.run]
        for results in _group_by(to_copy, lambda result: (found_in[result], result.run, result.tables)).values():
            self._copy_from(found_in[results[0]], results)
        return [result for result in planned if result not in found_in]

    def finish(self) -> dict[str, pd.DataFrame]:
        """Record that the results are complete, and return their places by run."""
        for ledger_name, ledger_results in self._results_by_ledger.items():
            self._mark_complete(ledger_name, ledger_results)
        by_run = _group_by(self._main_results, lambda result: result.run)
        places_by_run = {run: _places_table(results) for run, results in by_run.items()}
        self.analysis.remark_on(Results(self.folder, places_by_run, self.analysis.baselines))
        return places_by_run

    def _assign_run(self, planned: Sequence[PlannedResult]) -> dict[PlannedResult, str]:
        """Choose or begin one run for results that have the same settings, save its ledger, and set their `run`.

        Return the results that the folder already has, each with the run that has it, which may be an earlier one.
        """
        folder = self.folder
        settings = planned[0].cache_key.settings
        settings = replace(settings, notes={**settings.notes, "table": self.analysis.table})
        inputs_by_slot = {result.slot: self._inputs_of(result) for result in planned}
        all_inputs: dict[str, str] = {}
        question_parts: dict[str, str] = {}
        models: dict[str, Any] = {}
        tasks: dict[str, str] = {}
        for result in planned:
            all_inputs |= result.cache_key.other_inputs | inputs_by_slot[result.slot]
            question_parts |= result.cache_key.question.parts
            models |= result.cache_key.models
            tasks |= result.cache_key.tasks
        question = replace(planned[0].cache_key.question, parts=question_parts)

        # Confirming reads activations, so it is done before the lock is taken. The ledger is then read again.
        _, ledger = folder.runs.ledger_for(settings, question, all_inputs)
        confirmed = self._confirm_old_results(planned, ledger)
        with folder.lock:
            folder.runs.record_lost_tables()
            settings, ledger = folder.runs.ledger_for(settings, question, all_inputs)
            finished = self._finished_slots(planned)
            for old_run in confirmed.keys() & ledger.inputs.keys():
                slots = [slot for slot in confirmed[old_run] if ledger.agrees(old_run, inputs_by_slot[slot])]
                ledger.record(old_run, {slot: inputs_by_slot[slot] for slot in slots})
            run = ledger.choose_run(inputs_by_slot, all_inputs, finished)
            if run is None:
                run = folder.runs.new_run(settings, ledger)
            ledger.record(run, inputs_by_slot)
            ledger.make_current(run, inputs_by_slot.keys(), all_inputs)
            question.record_in(ledger)
            folder.runs.save(settings, ledger, run, models, tasks)
        self._results_by_ledger[settings.name] = planned

        found_in = {}
        for result in planned:
            slot = result.slot
            result.run = run
            result.is_lost = slot in ledger.lost.get(run, ())
            key = result_key(inputs_by_slot[slot])
            for candidate in (run, *ledger.inputs):  # its own run first, since that needs no copy
                if ledger.has_result(candidate, slot, key, finished):
                    found_in[result] = candidate
                    break
        return found_in

    def _confirm_old_results(self, planned: Sequence[PlannedResult], ledger: Ledger) -> dict[str, list[str]]:
        """Find an earlier release's results that the analysis can show to be the planned ones. Return slots by run.

        The ledger alone cannot tell, because it does not have those results' inputs.
        """
        confirmed = defaultdict(list)
        finished = self._finished_slots(planned) if ledger.inputs else set()
        for run in ledger.inputs:
            for result in planned:
                has_unknown_inputs = (run, result.slot) in finished and ledger.key(run, result.slot) is None
                if not has_unknown_inputs or not ledger.agrees(run, self._inputs_of(result)):
                    continue
                if self.analysis.confirms(self.folder, result, run):
                    confirmed[run].append(result.slot)
        return confirmed

    def _mark_complete(self, ledger_name: str, planned: Sequence[PlannedResult]) -> None:
        """Record in a ledger that these results have all their rows, and issue their receipts."""
        runs = self.folder.runs
        detail_tables = {table for result in planned for table in self._tables_of(result).details}
        written = [table for table in (*detail_tables, *self.analysis.shared_tables) if runs.has_table(table)]
        with self.folder.lock:
            ledger = runs.ledger(ledger_name)
            if ledger:
                ledger.mark_complete(planned[0].run, {result.slot for result in planned}, written)
                runs.save_ledger(ledger_name, ledger)
        for tables, results in _group_by(planned, self._tables_of).items():
            keys = {result.slot: result_key(self._inputs_of(result)) for result in results}
            issue_receipt(Receipt(ledger_name, tables.main, keys))

    def _inputs_of(self, result: PlannedResult) -> dict[str, str]:
        """Return a result's inputs, with the analysis's `revision` as one more."""
        return result.cache_key.inputs | {"method": str(self.analysis.revision)}

    def _tables_of(self, result: PlannedResult) -> ResultTables:
        return result.tables or self._default_tables

    def _finished_slots(self, planned: Sequence[PlannedResult]) -> set[tuple[str, str]]:
        """Return every `(run, slot)` that has rows in the main table of any of these results."""
        each_head = planned[0].cache_key.settings.each_head
        finished: set[tuple[str, str]] = set()
        for table in {self._tables_of(result).main for result in planned}:
            finished |= self.folder.finished(table, each_head)
        return finished

    def _copy_from(self, old_run: str, planned: Sequence[PlannedResult]) -> None:
        """Copy these results' rows and arrays from an earlier run into theirs, so that a call's results share a run."""
        folder = self.folder
        new_run = planned[0].run
        tables = self._tables_of(planned[0])
        output = Output()
        for name in (*tables.details, tables.main):
            rows = rows_at(folder.read(name, {"run": [old_run]}), _places_table(planned))
            if len(rows):
                output.tables[name].append(rows.assign(run=new_run))
        for result in planned:
            for key in result.keys:
                self._copy_arrays_from(old_run, key)
        write_outputs(folder, output)

    def _copy_arrays_from(self, old_run: str, key: dict[str, Any]) -> None:
        """Copy any arrays that an earlier run saved for the result with this key."""
        old_paths = self.analysis.saved_files({**key, "run": old_run})
        new_paths = self.analysis.saved_files(key)
        for old_path, new_path in zip(old_paths, new_paths, strict=True):
            if (self.folder.path / old_path).with_suffix(".json").exists():
                arrays, description = load_arrays(self.folder.path / old_path)
                copied = SavedArrays(new_path, arrays, {**description, "run": key["run"]})
                write_outputs(self.folder, Output(files=[copied]))


def _bring_into_folder(drivers: Sequence[_Driver]) -> None:
    """Copy or compute every planned result that the drivers' folder lacks."""
    folder = drivers[0].folder
    with folder.merging_afterwards():
        missing_by_cluster: dict[Hashable, dict[Analysis, list[PlannedResult]]] = defaultdict(dict)
        claimed: set[tuple[str, str]] = set()  # two analyses may ask for the same result, which is computed once
        for driver in drivers:
            lacking = [result for result in driver.start() if (result.run, result.slot) not in claimed]
            claimed |= {(result.run, result.slot) for result in lacking}
            for kind, results in _group_by(lacking, lambda result: (result.library, result.runs_here)).items():
                missing_by_cluster[kind][driver.analysis] = results
        pa.default_memory_pool().release_unused()  # Arrow otherwise keeps what reading and writing the tables took
        for missing in missing_by_cluster.values():
            _compute(missing, folder)


def _compute(missing: Mapping[Analysis, Sequence[PlannedResult]], folder: ResultsFolder) -> None:
    """Run the jobs of results that need the same kind of cluster, and write the jobs' output as they finish."""
    first = next(iter(missing))
    with _cluster_for(first, missing[first][0]) as cluster:
        planned_jobs: list[JobAndRecorder] = []
        for analysis, results in missing.items():
            for source in analysis.sources:
                cluster.require_on_workers(source.presence_check(), source.location)
            planned_jobs += analysis.jobs(results, cluster)
        jobs, recorders = zip(*join_by_layer(planned_jobs, cluster), strict=True)
        title = ", ".join(dict.fromkeys(analysis.title for analysis in missing))
        with progress_bar(title, len(jobs), "jobs") as bar, OutputWriter(folder) as writer:

            def on_job_finished(index: int, returned: list[Any]) -> None:
                for record, member_returned in zip(recorders[index], returned, strict=True):
                    writer.add(record(member_returned))
                bar.update()

            run_jobs(cluster, jobs, on_job_finished)


def _cluster_for(analysis: Analysis, result: PlannedResult) -> AbstractContextManager[Cluster]:
    """Return a context that opens the cluster on which this result's jobs run."""
    if analysis.has_cluster:  # its jobs run in this process, and use the loaded model's workers themselves
        return nullcontext(Cluster(None, None))
    if result.runs_here:
        return this_process()
    return open_cluster(analysis.settings, result.library)


def _group_by(
    planned: Iterable[PlannedResult], key: Callable[[PlannedResult], Hashable]
) -> dict[Any, list[PlannedResult]]:
    groups = defaultdict(list)
    for result in planned:
        groups[key(result)].append(result)
    return groups


def _places_table(planned: Sequence[PlannedResult]) -> pd.DataFrame:
    """Return a table of the columns that identify these results, with a row for each view of each."""
    return pd.DataFrame([place for result in planned for place in result.places])
