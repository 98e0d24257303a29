"""Sorts what a block adds to its stream into attention and the MLP."""

import re
from collections import defaultdict

from actstore.models.anatomy.flow import Sum, Summand, holds_stream, is_projection
from actstore.models.anatomy.parts import Block, HookPoint, OutputProjection, ResidualStep, Term

# By the end of a class's name, since its start is the family's: ConvBertOutput has no convolution.
_ROLES = {
    "attention": re.compile(r"(Attention|Attn|MLA)(Block|Layer|Norm|Module)?[0-9]?$"),
    "mixer": re.compile(r"(Mixer|Mamba2?(Layer)?|ShortConv|DeltaNet|RecurrentBlock)$"),
    "mlp": re.compile(r"(MLP|FeedForward|FFN?|MoE|Experts|GLU|Output)(Block|Layer|Network)?$", re.IGNORECASE),
}
_COMPONENT_OF = {"attention": "attn_out", "mixer": "attn_out", "mlp": "mlp_out", "bare": "mlp_out"}


def block_of(entry: HookPoint, exit: HookPoint, output: Sum) -> Block:
    """From the sum that is its output. It has no steps unless every term has a module and a known role."""
    steps: list[ResidualStep] = []
    by_role: dict[str, list[tuple[Summand, float]]] = defaultdict(list)
    origins: Sum | None = output
    while origins:
        streams = [origin for origin in origins if origin.is_stream]
        roles = {origin: _role_of(origin) for origin in origins if not origin.is_stream}
        if len(streams) != 1 or not set(roles.values()) <= set(_COMPONENT_OF):
            return Block(entry, exit)
        for origin, role in roles.items():
            by_role[role].append((origin, origins[origin]))
        components = tuple(sorted({_COMPONENT_OF[role] for role in roles.values()}))
        norm = streams[0].tap
        steps.insert(0, ResidualStep(norm.module if norm else None, origins[streams[0]], components))
        origins = streams[0].made_from
    added = [component for step in steps for component in step.components]
    if not added or len(added) > len(set(added)):  # a part must lie within one step
        return Block(entry, exit)
    # Attention that adds nothing itself acts through another term, which is then not the MLP's alone.
    has_attention = any(_ROLES["attention"].search(type(part).__name__) for part in entry.module.modules())
    if not by_role["attention"] and (by_role["bare"] or (has_attention and not by_role["mixer"])):
        return Block(entry, exit)

    def terms(*roles: str) -> tuple[Term, ...]:
        return tuple(Term(origin.tap, scale) for role in roles for origin, scale in by_role[role] if origin.tap)

    by_component = {"attn_out": terms("attention", "mixer"), "mlp_out": terms("mlp", "bare")}
    projection = _projection_behind(*by_role["attention"][0]) if len(by_role["attention"]) == 1 else None
    return Block(entry, exit, tuple(steps), by_component, terms("attention"), projection)


def is_residual(output: Sum) -> bool:
    """Whether a block's output is its input with something added."""
    while output and len(output) == 1 and holds_stream(output):
        output = next(iter(output)).made_from or {}
    return holds_stream(output)


def _role_of(origin: Summand) -> str:
    """Empty where it is not known."""
    if origin.tap is None:
        return ""
    for module in origin.within:
        for role, ending in _ROLES.items():
            if ending.search(type(module).__name__):
                return role
    if is_projection(origin.tap.module):
        return "bare"
    roles = set(map(_role_of, origin.made_from or ()))
    return roles.pop() if len(roles) == 1 else ""


def _projection_behind(origin: Summand, scale: float) -> OutputProjection | None:
    """The linear layer that only norms and factors separate from this origin."""
    path = []
    while origin.tap:
        module = origin.tap.module
        if is_projection(module):
            path.append((module, scale))
            return OutputProjection(
                origin.tap._replace(side="input"), tuple(path[::-1]), origin.heads, origin.input_width
            )
        if origin.is_norm:
            path.append((module, scale))
            scale = 1.0
        if not origin.made_from or len(origin.made_from) > 1:
            break
        ((origin, factor),) = origin.made_from.items()
        scale *= factor
    return None
