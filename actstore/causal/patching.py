"""Activation patching, which measures how much of the clean answer returns when a corrupted text gets clean values.

A patch replaces one position of one layer or, for `attn`, one head. Its effect is the change that it makes to
`logit_diff`, as a share of the gap between the clean and the corrupted texts. Direct effects, which need no corrupted
text, are found for heads and MLPs alike. All the results go to `patching.csv`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import run_analysis
from actstore.causal.figures import interval_caveats, patching_figures, patching_listings, patching_verdicts
from actstore.causal.inputs import ModelInput, PairedInput, digest_of_inputs, make_inputs, require_chosen_tokens
from actstore.causal.prompts import Prompts
from actstore.causal.session import Session, model_with_head, open_session
from actstore.causal.settings import BIAS, EMBEDDING, PatchSettings
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.load import Data
from actstore.corpus.tables import digest_of
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.models.structure.layers import wanted_points
from actstore.points import Point, head_name
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results
from actstore.store.io.files import Location

_TEXTS_NAMED = 5  # in an error


def patch(model: Any, data: Data, *, out: Location | None = None, tokenizer: Any = None, **settings: Any) -> Results:
    """Patch a clean text's activations into its corrupted version, one position or head at a time.

    `results.table("patching")` has the effects. With `method="direct"`, it has what each head and MLP adds to
    `logit_diff`.

    Args:
        model: A model, given as for `extract_activations`. It must have its output head.
        data: A table with `text`, `corrupted`, `answer` and, usually, `distractor`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `component`, `layers`, `method`, `align`, `where` and `limit` as in `actstore patch`, and how to
            read files, load the model and where to run, as in `ExtractSettings`.
    """
    options = PatchSettings(**settings)
    with without_repeated_notices():
        prompts = Prompts.read(data, options, options.required_columns)
        source = model_with_head(model, options, tokenizer)
        source.with_gradients = options.method != "exact"
        points = wanted_points({name: source.layers_of(name) for name in options.components}, options.layers)
        filters = [options.where] if options.where else []
        clean = make_inputs(prompts, source, filters)
        require_chosen_tokens(clean, filters)
        analysis_type: Any = Patching
        if options.method == "direct":
            _require_one_token_each(clean, source.architecture.causal)
            analysis_type = DirectEffects
            inputs: Sequence[ModelInput] = clean
        else:
            inputs = _pair_inputs(clean, make_inputs(prompts.corrupted(), source), options)
        with open_session(source, prompts, inputs, points, wanted=(options.components, options.layers)) as session:
            return run_analysis(lambda: analysis_type(session, inputs, session.trial.points, options), out)


class Patching(Analysis[Point]):
    """The analysis behind `patch`. A planned result is all the patches at one point."""

    name = "patch"
    title = "Patching"
    table = "patching"
    settings_type = PatchSettings
    has_cluster = True
    revision = 2
    settings: PatchSettings

    def __init__(self, session: Session, inputs: Sequence[Any], points: list[Point], settings: PatchSettings) -> None:
        self.settings = settings
        self._session = session
        self._inputs = inputs
        self._points = points
        self._longest = max(inputs, key=lambda model_input: model_input.n_text_tokens)

    def planned_results(self) -> list[PlannedResult[Point]]:
        """Plan a result for each point. One for `attn` has a place for each head."""
        data_digest = self._digest_of_data()
        planned = []
        for point in self._points:
            component, layer = point
            settings = {"method": self.settings.method}
            if self.settings.where:
                settings["where"] = self.settings.where
            place = self._session.place(component, layer)
            places = [place]
            if component == "attn":
                places = [{**place, "head": str(head)} for head in range(self._count_patches(point))]
            elif self.settings.align != "start":
                settings["align"] = self.settings.align
            if component == "attn" or self.settings.method == "direct":  # direct effects all share one run
                settings["heads"] = "each"
            cache_key = self._session.cache_key(self.name, settings, {"data": data_digest})
            planned.append(PlannedResult(places, cache_key, point, library=None))
        return planned

    def jobs(self, missing: Sequence[PlannedResult[Point]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield one job for all the missing points, since they share the clean and the corrupted pass."""
        from actstore.causal.measures import measure_patches

        patches_per_point = {result.subject: self._count_patches(result.subject) for result in missing}
        measure_batch = partial(measure_patches, patches_per_point, self.settings.method)
        job = Job(partial(self._session.measure_by_text, measure_batch, self._inputs), uses_every_core=True)
        yield job, partial(self._record, missing)

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        return patching_verdicts(rows)

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Warn if the texts hardly differ in `logit_diff`, or if their positions may not hold the same words."""
        if "gap_low" in rows and ((rows["gap_low"] <= 0) & (rows["gap_high"] >= 0)).any():
            yield "Warning: logit_diff hardly differs between clean and corrupted texts, so effects are mostly noise."
        if rows.loc[rows["position"].fillna(-1) >= 0, "n_texts"].nunique() > 1:
            yield "The pairs differ in length, and positions count from the start, so one may hold different words."
        yield from interval_caveats(rows, "effect")

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        return patching_figures(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return patching_listings(rows)

    def _digest_of_data(self) -> str:
        """Hash the pairs, and the tokens that a filter chose of them."""
        clean_ids = np.concatenate([model_input.clean_ids for model_input in self._inputs])
        return digest_of([digest_of_inputs(self._inputs)], clean_ids)

    def _count_patches(self, point: Point) -> int:
        """Return the number of heads for `attn`. Otherwise it is 1 with a filter, or else the most tokens in a text."""
        component, _ = point
        if component == "attn":
            return self._session.trial.heads or 1
        if self.settings.where or self.settings.method == "direct":
            return 1
        return self._longest.n_text_tokens

    def _site_columns(self, result: PlannedResult[Point], index: int) -> dict[str, Any]:
        """Return the columns that say what one of a result's patches replaces."""
        component, layer = result.subject
        shared = {"position": None, "token": "", "where": self.settings.where or "", "method": self.settings.method}
        if component == "attn":
            return {**result.keys[index], "name": head_name(layer, index), **shared}
        columns = {**result.keys[0], "name": "", **shared}
        if self.settings.where or self.settings.method == "direct":
            return columns
        position = index if self.settings.align == "start" else index - self._longest.n_text_tokens
        return columns | {"position": position, "token": self._token_label(index)}

    def _record(self, missing: Sequence[PlannedResult[Point]], logit_diffs: np.ndarray) -> Output:
        """Make a row of the table for each patch, from the texts that have a token for it.

        `logit_diffs` is `(2 + patches, texts)`: the clean values, the corrupted ones, and each patch's change.
        """
        clean, corrupted, *changes = logit_diffs
        gap = clean - corrupted
        if not _is_gap(gap, clean):  # effects are shares of it
            raise ActstoreError("The clean and corrupted texts give the same logit_diff, so no effect is defined.")
        groups = self._session.prompts.groups
        gap_low, gap_high = Bootstrap(groups, 0).mean_interval(gap)
        has_site = np.zeros((self._longest.n_text_tokens, len(gap)), bool)
        has_heads = np.zeros(len(gap), bool)
        for model_input in self._inputs:
            has_site[model_input.sites[model_input.sites >= 0], model_input.text] = True
            has_heads[model_input.text] |= model_input.patches_heads.any()

        rows = []
        for result in missing:
            component, _ = result.subject
            for index in range(self._count_patches(result.subject)):
                texts = has_heads if component == "attn" else has_site[index]
                change = changes.pop(0)[texts]
                low, high = Bootstrap(groups[texts], 0).ratio_interval(change, gap[texts])
                effect = change.sum() / gap[texts].sum() if _is_gap(gap[texts], clean[texts]) else np.nan
                row = {**self._site_columns(result, index), "effect": effect, "effect_low": low, "effect_high": high}
                rows.append(
                    row | {"clean": clean[texts].mean(), "corrupted": corrupted[texts].mean(), "n_texts": texts.sum()}
                )
        return Output({self.table: [pd.DataFrame(rows).assign(gap_low=gap_low, gap_high=gap_high)]})

    def _token_label(self, position: int) -> str:
        """Return the token at this position of the longest pair, as `clean / corrupted` if the two differ."""
        longest = self._longest
        distinct_ids = dict.fromkeys(longest.text_ids(ids)[position] for ids in (longest.clean_ids, longest.window.ids))
        return " / ".join(self._session.source.tokenizer.decode([token_id]).strip() for token_id in distinct_ids)


class DirectEffects(Patching):
    """The analysis behind `patch --method direct`. Unless only some are chosen, its effects add up to `logit_diff`."""

    def __init__(self, session: Session, inputs: Sequence[Any], points: list[Point], settings: PatchSettings) -> None:
        if settings.component is None and settings.layers is None:
            points = [(EMBEDDING, 0), *points, (BIAS, session.source.architecture.n_layers)]
        super().__init__(session, inputs, points, settings)

    def jobs(self, missing: Sequence[PlannedResult[Point]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield one job for all the points, since one pass gives them all, and the bias is what the heads leave."""
        from actstore.causal.direct import measure_direct_effects

        parts_per_point = {point: self._count_patches(point) for point in self._points}
        measure_batch = partial(measure_direct_effects, parts_per_point)
        job = Job(partial(self._session.measure_by_text, measure_batch, self._inputs), uses_every_core=True)
        yield job, partial(self._record, missing)

    def _digest_of_data(self) -> str:
        return digest_of_inputs(self._inputs)

    def _record(self, missing: Sequence[PlannedResult[Point]], logit_diffs: np.ndarray) -> Output:
        """Make a row for each effect of the missing results. `logit_diffs` has the total, and then every effect."""
        total, *effects = logit_diffs
        bootstrap = Bootstrap(self._session.prompts.groups, 0)
        results = {result.subject: result for result in missing}
        rows = []
        for point in self._points:
            for index in range(self._count_patches(point)):
                effect = effects.pop(0)
                if point in results:
                    low, high = bootstrap.mean_interval(effect)
                    row = self._site_columns(results[point], index)
                    row |= {"effect": effect.mean(), "effect_low": low, "effect_high": high}
                    rows.append(row | {"clean": total.mean(), "corrupted": np.nan, "n_texts": len(total)})
        return Output({self.table: [pd.DataFrame(rows)]})


def _is_gap(gap: np.ndarray, clean: np.ndarray) -> bool:
    """Tell whether the clean and the corrupted texts differ in their mean `logit_diff` by more than rounding."""
    return bool(abs(gap.mean()) >= 1e-6 * (1 + abs(clean.mean())))


def _require_one_token_each(inputs: Sequence[ModelInput], is_causal: bool) -> None:
    """Refuse what direct effects cannot be found for: a masked model, or an answer of several tokens."""
    if not is_causal:
        raise ActstoreError("Direct effects need a model that predicts the next token. Use --method exact.")
    n_targets = Counter[int]()
    for model_input in inputs:
        n_targets[model_input.text] += len(model_input.answer_targets)
    longer = [text for text, count in n_targets.items() if count != 2]
    if longer:
        raise ActstoreError(
            f"Direct effects need an answer and a distractor of one token each, which {len(longer):,} texts lack, such "
            f"as text {longer[0]}. --dry-run shows the first text's tokens."
        )


def _pair_inputs(
    clean: Sequence[ModelInput], corrupted: Sequence[ModelInput], settings: PatchSettings
) -> list[PairedInput]:
    """Join each corrupted input with its clean one, and number its sites. Refuse pairs that do not line up.

    If positions are to be patched from the start, also warn of pairs whose length is not the usual one.
    """
    clean_lengths = _lengths_by_text(clean)
    corrupted_lengths = _lengths_by_text(corrupted)
    misaligned = {text for text in clean_lengths if clean_lengths[text] != corrupted_lengths[text]}
    unmatched_answers = _count_answer_targets(clean) - _count_answer_targets(corrupted)
    misaligned |= {text for text, _ in unmatched_answers}
    if misaligned:
        first_few = sorted(misaligned)[:_TEXTS_NAMED]
        named = "; ".join(f"text {text} has {clean_lengths[text]} and {corrupted_lengths[text]}" for text in first_few)
        raise ActstoreError(
            f"The tokens of {len(misaligned):,} pairs do not line up, counting texts from 0: {named}. "
            "A clean text and its corrupted one need as many tokens, with the answer in the same place."
        )

    usual_length, _ = Counter(clean_lengths.values()).most_common(1)[0]
    unusual = sorted(text for text, length in clean_lengths.items() if length != usual_length)
    if unusual and settings.components != ["attn"] and settings.align == "start" and not settings.where:
        notify(
            f"Warning: {len(unusual):,} pairs, such as text {unusual[0]}, do not have the usual {usual_length} tokens. "
            "Positions count from the start, so one position is not the same word in all of them. "
            "--align end counts from the end, and --where chooses tokens."
        )

    longest = max(clean_lengths.values())
    pairs = []
    for clean_input, corrupted_input in zip(clean, corrupted, strict=True):
        positions = clean_input.positions
        patches_heads = np.ones(len(positions), bool)
        if settings.where:
            patches_heads = np.asarray(clean_input.window.edited) > 0
            sites = np.where(patches_heads, 0, -1)
        else:
            shift = longest - clean_input.n_text_tokens if settings.align == "end" else 0
            sites = np.where(positions >= 0, positions + shift, -1)
        window = replace(corrupted_input.window, edited=clean_input.window.edited)
        fields: dict[str, Any] = vars(corrupted_input) | {"window": window}
        pairs.append(PairedInput(**fields, clean_ids=clean_input.window.ids, sites=sites, patches_heads=patches_heads))
    return pairs


def _lengths_by_text(inputs: Sequence[ModelInput]) -> dict[int, int]:
    """Return each text's number of tokens. The inputs are read backward, so that a text's first input decides."""
    return {model_input.text: model_input.n_text_tokens for model_input in reversed(inputs)}


def _count_answer_targets(inputs: Sequence[ModelInput]) -> Counter[tuple[int, bytes]]:
    """Count the inputs by their text and their answers' positions and tokens."""
    return Counter((model_input.text, model_input.answer_targets.tobytes()) for model_input in inputs)
