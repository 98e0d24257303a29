"""The `demo` command, which shows its results on one screen and leaves the rest to the report."""

import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from actstore.results import Results

_LINE_WIDTH = 100


def demo(out: Annotated[str, typer.Option(help="The folder to write to.", metavar="DIR")] = "actstore-demo") -> None:
    """Run the demo, show its results, and print the report's path and the command that opens the explorer."""
    from actstore.report import write_report
    from actstore.workflows import run_demo

    results = run_demo(out)
    report = write_report(results, full=True)
    print()
    _print_findings(results)
    print(f"Report: {report}")
    folder = Path(out)
    program = "actstore"
    if Path(sys.argv[0]).name == "actstore" and not shutil.which("actstore"):
        program = sys.argv[0]  # it is not on the PATH, so the user needs the path that they ran it by
    command = shlex.join([program, "serve", str(folder / "activations.zarr"), "--results", str(folder / "results")])
    print(f"To open the explorer, run this and go to http://localhost:8000:\n  {command}")


def _print_findings(results: "Results") -> None:
    """Print each task's best layer, what the audit found, and the effect of the edits."""
    from actstore.causal.figures import intervention_listings
    from actstore.figures.listing import Listing
    from actstore.figures.score_listings import summary_listing
    from actstore.report.terminal import print_listings
    from actstore.results.audit import audit_lines

    effects = results.table("interventions")
    model = effects["model"].iloc[-1]
    summary = summary_listing(results.table("summary", model=model))
    columns = ["task", "best layer", "tied layers", "score", "95% interval", "majority", "selectivity"]
    scores = summary.table[columns].rename(columns={"score": "accuracy"})
    title = "1. Can a word's part of speech (upos) and a noun's number be read from GPT-2?"
    print_listings([Listing(title, summary.caption, scores)])

    print("2. Could something else explain those scores?")
    for line, is_finding in audit_lines(results.audit[results.audit["model"] == model]):
        if is_finding:
            print(textwrap.fill(line, _LINE_WIDTH))
    print()

    (edits,) = intervention_listings(effects[effects["model"] == model])
    table = edits.table[["edit", "at", "logit_diff", "95% interval", "controls", "p"]]
    title = '3. Does it use the number? The probe\'s direction makes "keys" singular in "The keys near the house".'
    caption = 'logit_diff is how much it prefers "are" to "is", over 8 nouns. Controls edit in random directions.'
    print_listings([Listing(title, caption, table)])
