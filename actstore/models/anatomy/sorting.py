"""Sorts what a block adds to the residual stream into attention and the MLP, by the class names of its modules.

Each summand that `flow.py` found gets a role. A `mixer` carries information between tokens without being attention,
as Mamba does. `bare` is a linear layer in no module of a known role, as where a block holds its MLP's layers itself.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch

from actstore.models.anatomy.flow import Sum, Summand, holds_stream, is_projection
from actstore.models.anatomy.parts import Block, HookPoint, OutputProjection, ResidualStep, Router, Term

# Roles go by the end of a class's name, since its start is the family's: ConvBertOutput has no convolution.
_ROLES = {
    "attention": re.compile(r"(Attention|Attn|MLA)(Block|Layer|Norm|Module)?[0-9]?$"),
    "mixer": re.compile(r"(Mixer|Mamba2?(Layer)?|ShortConv|DeltaNet|RecurrentBlock)$"),
    "mlp": re.compile(r"(MLP|FeedForward|FFN?|MoE|Experts|GLU|Output)(Block|Layer|Network)?$", re.IGNORECASE),
}
_COMPONENT_OF = {"attention": "attn_out", "mixer": "attn_out", "mlp": "mlp_out", "bare": "mlp_out"}


def describe_block(
    entry: HookPoint, exit: HookPoint, output: Sum, reads: Sequence[tuple[HookPoint, Sum]], router: Router | None
) -> Block:
    """Build a `Block` from the sum that its output is, the sums that its modules read, and any router.

    The sum is taken apart from the output backwards, one step for each norm that the stream itself went through. If
    any summand cannot be given a role with certainty, the block has only its entry and exit.
    """
    untraced = Block(entry, exit)
    steps: list[ResidualStep] = []
    by_role: dict[str, list[tuple[Summand, float]]] = defaultdict(list)
    before_mlp: set[Summand] = set()  # what the MLP's output is added to
    total: Sum | None = output
    while total:
        streams = [summand for summand in total if summand.is_stream]
        roles = {summand: _role_of(summand) for summand in total if not summand.is_stream}
        if len(streams) != 1 or any(role not in _COMPONENT_OF for role in roles.values()):
            return untraced
        stream = streams[0]
        for summand, role in roles.items():
            by_role[role].append((summand, total[summand]))
        components = tuple(sorted({_COMPONENT_OF[role] for role in roles.values()}))
        if "mlp_out" in components:
            before_mlp = {stream, *(summand for summand, role in roles.items() if _COMPONENT_OF[role] == "attn_out")}
        norm = stream.hook_point.module if stream.hook_point else None
        steps.insert(0, ResidualStep(norm, total[stream], components))
        total = stream.made_from  # the norm's input, or None at the block's own input

    added = [component for step in steps for component in step.components]
    if not added or len(added) > len(set(added)):  # each component must lie within one step
        return untraced
    if not by_role["attention"]:
        # Attention that adds nothing itself acts through another term, which is then not the MLP's alone.
        has_attention = any(is_attention(module) for module in entry.module.modules())
        if by_role["bare"] or (has_attention and not by_role["mixer"]):
            return untraced

    terms = {
        "attn_out": _as_terms(by_role["attention"] + by_role["mixer"]),
        "mlp_out": _as_terms(by_role["mlp"] + by_role["bare"]),
    }
    projections = {}
    for component, summands in (("attn", by_role["attention"]), ("mlp_hidden", by_role["mlp"] or by_role["bare"])):
        projection = _projection_behind(*summands[0]) if len(summands) == 1 else None
        if projection:
            projections[component] = projection
            terms[component] = (Term(projection.hook_point),)
    if router:
        terms["router"] = (Term(router.hook_point),)

    # There is a stream between attention and the MLP only if some module reads it. None does if they run side by side.
    mid_reader = None
    mid_reads = [(reader, read) for reader, read in reads if set(read) == before_mlp]
    if mid_reads and added == ["attn_out", "mlp_out"]:
        mid_reader, mid = mid_reads[0]
        terms["resid_mid"] = tuple(Term(summand.hook_point or entry, scale) for summand, scale in mid.items())
    return Block(entry, exit, tuple(steps), terms, _as_terms(by_role["attention"]), projections, router, mid_reader)


def is_attention(module: torch.nn.Module) -> bool:
    """Tell whether a module's class is named as attention's are."""
    return bool(_ROLES["attention"].search(type(module).__name__))


def is_residual(output: Sum) -> bool:
    """Tell whether a block's output is its input with something added, perhaps followed by norms."""
    while len(output) == 1 and holds_stream(output):
        (stream,) = output
        output = stream.made_from or {}
    return holds_stream(output)


def _as_terms(scaled_summands: list[tuple[Summand, float]]) -> tuple[Term, ...]:
    return tuple(Term(summand.hook_point, scale) for summand, scale in scaled_summands if summand.hook_point)


def _role_of(summand: Summand) -> str:
    """Return a summand's role, or an empty string if that is not known.

    The outermost of its modules with a telling class name decides. Failing that, a linear layer is `bare`, and any
    other module has the role that everything it was made from shares.
    """
    if summand.hook_point is None:
        return ""
    for module in summand.call_stack:
        for role, ending in _ROLES.items():
            if ending.search(type(module).__name__):
                return role
    if is_projection(summand.hook_point.module):
        return "bare"
    roles = {_role_of(source) for source in summand.made_from or ()}
    return roles.pop() if len(roles) == 1 else ""


def _projection_behind(summand: Summand, scale: float) -> OutputProjection | None:
    """Trace attention's or the MLP's summand, whose factor is `scale`, back to the linear layer that it came from.

    Return None if anything but norms and constant factors lies between the two.
    """
    if summand.hook_point is None:
        return None
    adds = Term(summand.hook_point, scale)
    path = []  # from the summand backwards
    while summand.hook_point:
        module = summand.hook_point.module
        if is_projection(module):
            path.append((module, scale))
            layer_input = summand.hook_point._replace(side="input")
            return OutputProjection(layer_input, tuple(reversed(path)), summand.heads, summand.input_width, adds)
        if summand.is_norm:
            path.append((module, scale))
            scale = 1.0
        if not summand.made_from or len(summand.made_from) > 1:
            break
        summand, factor = next(iter(summand.made_from.items()))
        scale *= factor
    return None
