"""The places in a store that a selection names, and the run that results from them belong to."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from actstore.messages import ActstoreError, notify
from actstore.options import parse_names
from actstore.probes.data.features import LayerFeatures
from actstore.probes.settings import Selection
from actstore.query.selection import HeadChoice, choose_heads, choose_layers, choose_models
from actstore.query.source import Source
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.plan import ModelPlan
from actstore.version import VERSION

Keys = Sequence[Mapping[str, Any]]
_HOW_TEXT_IS_READ = ("unit", "pool", "where", "spacing", "bos", "final_norm", "max_length")


@dataclass(frozen=True)
class Site:
    """One component of one model."""

    plan: ModelPlan
    component: str
    layers: list[int]
    heads: HeadChoice | None
    each_head: bool

    @property
    def head_names(self) -> list[str]:
        """The `head` column of each view."""
        if self.heads and self.each_head:
            return [str(head) for head in range(self.heads.n_heads)]
        return [str(self.heads or "")]

    def features(self, copies: Sequence[tuple[Source, ModelPlan]], layers: Sequence[int]) -> list[LayerFeatures]:
        """`copies` are this model in each store that is read."""
        for _, plan in copies:
            choose_layers(plan, self.component, layers)
            if plan.components[self.component].width != self.plan.components[self.component].width:
                raise ActstoreError(f"{plan.label} has another width in a store of --test or --calibrate.")
        readers = [source.readers(plan, self.component, layers) for source, plan in copies]
        return [LayerFeatures(n, [own[n] for own in readers], self.heads, len(self.head_names)) for n in layers]

    @property
    def depth(self) -> int:
        return len(self.layers_up_to(self.plan.components[self.component].last_layer))

    def layers_up_to(self, top: int) -> range:
        return range(self.plan.components[self.component].first_layer, top + 1)

    def keys(self, run: str, source: Source, task: str) -> list[dict[str, Any]]:
        """The first columns of each view's results."""
        place = {"corpus": source.corpus().name, "model": self.plan.label, "step": self.plan.step}
        return [
            {"run": run, **place, "component": self.component, "head": head, "task": task} for head in self.head_names
        ]


def choose_sites(source: Source, selection: Selection) -> list[Site]:
    components, sites = parse_names(selection.component), []
    if not components:
        raise ActstoreError("--component is empty. Name at least one, such as resid.")
    for plan in choose_models(source, selection.model):
        layers = {name: choose_layers(plan, name, selection.layers) for name in components}
        headed = [name for name in components if plan.components[name].heads] or components
        for name in components:
            heads = choose_heads(plan, name, selection.heads) if name in headed else None
            sites.append(Site(plan, name, layers[name], heads, bool(heads) and str(selection.heads) == "each"))
            source.readers(plan, name, layers[name])  # refuses an unfinished layer before anything is written
    return sites


def claim_run(
    folder: ResultsFolder,
    analysis: str,
    source: Source,
    plans: Sequence[ModelPlan],
    selection: Selection,
    tasks: Mapping[str, str],
    further: Mapping[str, Any] | None = None,
) -> str:
    """`tasks` maps names to digests of their examples. `further` are settings that `selection` cannot spell."""
    corpus, further = source.corpus(), further or {}
    hashed = {
        "analysis": analysis,
        "corpus": {"name": corpus.name, "identity": corpus.identity},
        "extraction": {name: getattr(plans[0].recipe, name) for name in _HOW_TEXT_IS_READ},
        "settings": {**selection.spelt_out(defaults=False), **further},
    }
    notes = {"settings": {**selection.spelt_out(defaults=True), **further}, "actstore": VERSION}
    models = {plan.label: {"fingerprint": plan.provenance["fingerprint"], **asdict(plan.recipe)} for plan in plans}
    return folder.claim_run(hashed, notes, models=models, tasks=tasks)


def missing_layers(
    folder: ResultsFolder, table: str, sites: Sequence[Site], keys: Sequence[Keys], *, merge: bool = True
) -> list[tuple[int, ...]]:
    """For each site with its keys, the layers that a table lacks."""
    if merge:
        folder.merge()
    names = _identifying(keys)
    done = set(folder.read(table)[[*names, "layer"]].itertuples(index=False, name=None))
    missing = [
        tuple(layer for layer in site.layers if any((*(key[name] for name in names), layer) not in done for key in own))
        for site, own in zip(sites, keys, strict=True)
    ]
    total = sum(len(site.layers) for site in sites)
    if skipped := total - sum(map(len, missing)):
        notify(f"{skipped:,} of {total:,} results are already in {folder.path}, and are not computed again.")
    return missing


def results_of(folder: ResultsFolder, sites: Sequence[Site], keys: Sequence[Keys]) -> Results:
    only = {name: list({key[name] for own in keys for key in own}) for name in _identifying(keys)}
    return Results(folder, only | {"layer": list({layer for site in sites for layer in site.layers})})


def _identifying(keys: Sequence[Keys]) -> list[str]:
    return [name for name in keys[0][0] if name not in ("corpus", "step")]


def describe_model(site: Site) -> dict[str, Any]:
    """All that it takes to compute the same activations again."""
    plan = site.plan
    origin = {
        name: plan.provenance.get(name) for name in ("model", "commit", "random_init", "fingerprint", "chat_template")
    }
    return {
        "origin": {**origin, "revision": plan.revision},
        "recipe": asdict(plan.recipe),
        "dtype": plan.components[site.component].dtype,
    }
