"""Shows the replies of `intervene --generate` side by side, and plots their loss, for the report and the terminal."""

import unicodedata
from collections.abc import Iterator

import pandas as pd

from actstore.causal.figures import with_filters_in_names
from actstore.figures.drawing import Plot, legend_below, panels
from actstore.figures.listing import Listing, number
from actstore.figures.styles import line_styles

_EDIT = ["edit", "component", "layers", "task"]  # with `strength`, these tell a run's edits apart
_PROMPTS_SHOWN = 20
_LONGEST_PROMPT = 200  # characters, from its end
_LOSS_CAPTION = "A reply's loss is its mean per token under the plain model. A high one is a sign of damage."


def reply_figures(table: pd.DataFrame) -> Iterator[Plot | Listing]:
    """Yield each edit's replies beside the plain and the control's, and then a plot of their loss by strength."""
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
        plain = rows[rows["edit"] == "none"]
        edited = rows[rows["edit"] != "none"]
        if not len(plain) or not len(edited):
            continue
        for _, edit_rows in edited.groupby(_EDIT, sort=False):
            yield _side_by_side(plain, edit_rows, _PROMPTS_SHOWN)
        if edited["strength"].nunique() > 1:
            yield _plot_losses(model, plain, edited)


def reply_verdicts(table: pd.DataFrame) -> Iterator[str]:
    """Say how many replies each edit changes at its largest strength, and what it does to their loss."""
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
        plain = rows[rows["edit"] == "none"].set_index("text")
        if not len(plain):
            continue
        for _, edit_rows in rows[rows["edit"] != "none"].groupby(_EDIT, sort=False):
            strength = max(edit_rows["strength"], key=lambda strength: (abs(strength), strength))
            strongest = edit_rows[edit_rows["strength"] == strength]
            is_changed = strongest["reply"] != strongest["text"].map(plain["reply"])
            is_own = strongest["control"] == ""
            verdict = (
                f"{model}: {_title(strongest.iloc[0])}, strength {strength:g}, changes {is_changed[is_own].sum():,} of "
                f"{len(plain):,} replies, and their loss from {number(plain['loss'].mean(), '.2f')} "
                f"to {number(strongest.loc[is_own, 'loss'].mean(), '.2f')}."
            )
            if not is_own.all():
                control_loss = number(strongest.loc[~is_own, "loss"].mean(), ".2f")
                verdict += f" Its random control changes {is_changed[~is_own].sum():,}, with a loss of {control_loss}."
            yield verdict


def reply_listings(table: pd.DataFrame) -> Iterator[Listing]:
    """Yield a table for each model, with a row for each edit and strength: its mean loss, and its first reply."""
    for model, rows in with_filters_in_names(table).groupby("model", sort=False):
        lines = []
        for _, edit_rows in rows.groupby([*_EDIT, "strength"], sort=False):
            own = edit_rows[edit_rows["control"] == ""]
            first = own.iloc[0]
            lines.append(
                {
                    "edit": first["edit"],
                    "at": f"{first['component']} {first['layers']}".strip(),
                    "strength": f"{first['strength']:g}",
                    "loss": number(own["loss"].mean()),
                    "control's loss": number(edit_rows.loc[edit_rows["control"] != "", "loss"].mean()),
                    "first reply": _visible(first["reply"]),
                }
            )
        lines.sort(key=lambda line: line["edit"] != "none")
        caption = f"{_LOSS_CAPTION} replies.csv has every reply."
        yield Listing(f"Replies of {model}", caption, pd.DataFrame(lines))


def _side_by_side(plain: pd.DataFrame, edited: pd.DataFrame, n_prompts: int) -> Listing:
    """Make one edit's table. Each prompt has a row for each strength, with the plain, edited and control replies."""
    plain = plain.set_index("text")
    lines = []
    for (text, strength), rows in edited[edited["text"] < n_prompts].groupby(["text", "strength"]):
        is_first = strength == edited["strength"].min()
        prompt = plain.loc[text, "prompt"]
        shortened = prompt if len(prompt) <= _LONGEST_PROMPT else f"...{prompt[-_LONGEST_PROMPT:]}"
        line = {"prompt": _visible(shortened) if is_first else "", "strength": f"{strength:g}"}
        line["plain"] = _with_loss(plain.loc[text]) if is_first else ""
        for _, row in rows.sort_values("control").iterrows():
            line["random control" if row["control"] else "edited"] = _with_loss(row)
        lines.append(line)
    first = edited.iloc[0]
    caption = f"Losses are in brackets. {_LOSS_CAPTION}"
    if len(plain) > n_prompts:
        caption += f" These are the first {n_prompts} of {len(plain):,} prompts."
    return Listing(f"{first['model']} under {_title(first)}", caption, pd.DataFrame(lines))


def _plot_losses(model: str, plain: pd.DataFrame, edited: pd.DataFrame) -> Plot:
    """Plot the replies' mean loss by strength, in a panel for each edit."""
    means = edited.groupby([*_EDIT, "control", "strength"], as_index=False)["loss"].mean()
    groups = means.groupby(_EDIT, sort=False)
    figure, axes_list = panels(len(groups))
    colour = line_styles(edited.assign(series=""))[""]["color"]
    for axes, (_, rows) in zip(axes_list, groups, strict=False):
        axes.set(title=_title(rows.iloc[0]), xlabel="strength", ylabel="loss under the plain model")
        axes.axhline(plain["loss"].mean(), color="black", linewidth=0.8, linestyle=":", label="plain model")
        for control, curve in rows.groupby("control"):
            style = {"color": "#999999", "label": "random control"} if control else {"color": colour, "label": "edit"}
            losses = curve.set_index("strength")["loss"]
            losses[0.0] = losses.get(0.0, plain["loss"].mean())  # at strength 0, every edit is the plain model
            axes.plot(losses.sort_index(), marker="o", **style)
    legend_below(figure)
    unedited = pd.DataFrame({"edit": ["none"], "loss": [plain["loss"].mean()]})
    numbers = pd.concat([unedited, means], ignore_index=True)
    return Plot(f"reply-loss-{model}", f"Loss of the replies of {model}", _LOSS_CAPTION, figure, numbers)


def _title(row: pd.Series) -> str:
    return f"{row['edit']} at {row['component']} {row['layers']}"


def _with_loss(row: pd.Series) -> str:
    return f"{_visible(row['reply'])} [{number(row['loss'], '.2f')}]"


def _visible(text: str) -> str:
    """Spell out line breaks and other control characters, which a model may write and a terminal would obey."""
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) == "Cc" else letter for letter in text)
