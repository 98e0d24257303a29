"""Defines `intervene`, which runs a model under edits. It measures them, has it write replies under them, or both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from actstore.analysis.base import Analysis
from actstore.analysis.driver import run_analyses
from actstore.causal.edit_sweeps import with_distinct_names
from actstore.causal.inputs import make_inputs, require_chosen_tokens
from actstore.causal.interventions import Interventions
from actstore.causal.prompts import Prompts
from actstore.causal.session import model_with_head, open_session, suitable_edits, take_over_from_probes
from actstore.causal.settings import InterventionSettings
from actstore.causal.steered_replies import SteeredReplies, inputs_of_longest_replies
from actstore.corpus.load import Data
from actstore.messages import ActstoreError, without_repeated_notices
from actstore.models.edits import Edit, filters_of, require_edits
from actstore.results.view import Results
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location


@singular_or_plural
def intervene(
    model: Any,
    data: Data,
    edits: Sequence[Edit],
    *,
    out: Location | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Results:
    """Run a model under each edit in turn. `results.table("interventions")` has what each does to its output.

    With `generate`, `results.table("replies")` has what it writes under each. The other table is then made only if the
    data has answers.

    Args:
        model: A model, given as for `extract_activations`. It must have its output head.
        data: Texts or chats, or a table of those with, for `logit_diff`, `answer` and `distractor`.
        edits: Any of `Add`, `Remove`, `Erase`, `Clamp`, `Ablate` and `Together`.
        out: A results folder to add to. Default: a temporary one.
        **settings: `controls`, `generate`, `temperature`, `top_p` and `limit`; and how to read files, load the model
            and where to run, as in `ExtractSettings`.
    """
    options = InterventionSettings(**settings)
    edits = with_distinct_names(require_edits(edits))
    if not edits:
        raise ActstoreError("Give at least one edit.")
    with without_repeated_notices():
        prompts = Prompts.read(data, options)
        source = model_with_head(model, options, tokenizer)
        edits = suitable_edits(source, edits)
        take_over_from_probes(source, edits)

        makers: list[Callable[..., Analysis]] = []
        all_inputs = []
        if prompts.has_answers or not options.generate:
            inputs = make_inputs(prompts, source, filters_of(edits))
            makers.append(partial(Interventions, inputs=inputs))
            all_inputs += inputs
        if options.generate:
            from actstore.causal.requests import Requests  # not before now, since it imports PyTorch

            asked = Requests(prompts.corpus, source, options.decoding, filters_of(edits))
            makers.append(partial(SteeredReplies, asked=asked))
            all_inputs += inputs_of_longest_replies(asked, options.generate)

        require_chosen_tokens(all_inputs, filters_of(edits))
        points = [point for edit in edits for point in edit.points]
        with open_session(source, prompts, all_inputs, points) as session:
            return run_analyses([partial(make, session, edits=edits, settings=options) for make in makers], out)
