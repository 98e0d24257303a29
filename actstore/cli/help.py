"""Lays out a command's `--help`, with its flags in titled groups, and accepts the spellings that it leaves out.

A setting's flag goes in the group of the class that declares it, so no flag is named here. A flag that is required, or
that a command declares itself without naming a group, goes in the first group.
"""

import re
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

from actstore.messages import ActstoreError
from actstore.spellings import own_spelling

MAIN_FLAGS = "Main options"
WHICH_ACTIVATIONS = "Which activations"
WHICH_PROBE = "Which saved probe"

# Classes are given by name, because importing them all would make every command slow to start.
GROUP_TITLES = {
    "CausalSettings": "Reading the data",
    "CopySettings": "What to copy",
    "CorpusSettings": "Reading the data",
    "ExtractSettings": "What to store",
    "FileSettings": "Reading the data",
    "GenerateSettings": "Generating replies",
    "InterventionSettings": "Which edits",
    "ModelSettings": "Loading and running the model",
    "PatchSettings": "What to patch",
    "Placement": "Where the work runs",
    "ProbeSettings": "Fitting and testing probes",
    "ProbingSettings": "Fitting and testing probes",
    "RowSelection": WHICH_ACTIVATIONS,
    "SavedEditSettings": "Which edits",
    "Selection": WHICH_ACTIVATIONS,
    "SimilaritySettings": WHICH_ACTIVATIONS,
}


def group_title(settings_class: type) -> str:
    """Return the title over a class's flags. A class that is not listed, say `NormSettings`, gets `Norm settings`."""
    name = settings_class.__name__
    if name in GROUP_TITLES:
        return GROUP_TITLES[name]
    words = re.findall(r"[A-Z][^A-Z]*", name)
    return " ".join(words).capitalize()


class GroupedHelpCommand(TyperCommand):
    """A command whose plain help has a section for each `rich_help_panel`, as Typer's own has only with Rich."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments, taking the singular of a flag for its plural, and the other way round."""
        options = {flag.removeprefix("--"): option for option in self.params for flag in option.opts}
        words = [_respelt_flag(word, options) for word in args]
        flags = [word.partition("=")[0] for word in words]
        for flag, word, typed in zip(flags, words, args, strict=True):
            # Of `--layer 3 --layer 5`, only the last would count.
            if word != typed and flags.count(flag) > 1 and not options[flag.removeprefix("--")].multiple:
                raise ActstoreError(f"Give {flag} once. If it takes several values, put commas between them.")
        return super().parse_args(ctx, words)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """List what follows the command's name in the usage line, leaving out hidden arguments."""
        pieces = [self.options_metavar] if self.options_metavar else []
        for parameter in self.get_params(ctx):
            if not getattr(parameter, "hidden", False):
                pieces.extend(parameter.get_usage_pieces(ctx))
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments, the main flags, and then the other groups in the order of their first flags."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], MAIN_FLAGS: []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is not None:  # a hidden parameter has none
                sections.setdefault(_section_of(parameter), []).append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _respelt_flag(word: str, known: Collection[str]) -> str:
    """Respell a word of the command line if it is a flag, such as `--layer` or `--layer=3`."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.removeprefix("--").partition("=")
    return f"--{own_spelling(name, known)}{equals}{value}"


def _section_of(parameter: Any) -> str:
    """Return the title that an argument or a flag is listed under."""
    if parameter.param_type_name == "argument":
        return "Arguments"
    return getattr(parameter, "rich_help_panel", None) or MAIN_FLAGS
