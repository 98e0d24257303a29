import re
from dataclasses import dataclass

import pytest
import typer

from actstore.cli import extract_main, main
from actstore.cli.app import build_app
from actstore.cli.commands import COMMANDS
from actstore.cli.flags import with_flags
from actstore.cli.help import GROUP_TITLES, GroupedHelpCommand
from actstore.compute.placement import Placement
from actstore.settings import Settings, setting


@pytest.fixture(scope="module")
def commands():
    return typer.main.get_command(build_app(COMMANDS)).commands


@pytest.fixture
def help_of(capsys):
    def help_of(*arguments, program=main):
        with pytest.raises(SystemExit) as stop:
            program([*arguments, "--help"])
        assert not stop.value.code
        return capsys.readouterr().out

    return help_of


def flags_by_title(text):
    """Read the titles in a command's help, and the first long spelling of each flag under them."""
    sections = re.findall(r"(?m)^([A-Z][\w ]*):\n((?:  .*\n)+)", text)
    titles = [title for title, _ in sections]
    assert len(titles) == len(set(titles))
    return {title: re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", rows) for title, rows in sections if title != "Arguments"}


def options_of(command):
    return [parameter for parameter in command.params if parameter.param_type_name == "option"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_flag_once_under_a_title(name, commands, help_of):
    groups = flags_by_title(help_of(name))
    options = options_of(commands[name])
    listed = [flag for flags in groups.values() for flag in flags]
    assert sorted(listed) == sorted(["--help", *(option.opts[0] for option in options)])
    assert next(iter(groups)) == "Main options"
    assert len(groups["Main options"]) <= 8
    assert {option.opts[0] for option in options if option.required} <= set(groups["Main options"])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_usage_line_shows_only_named_arguments(name, help_of):
    usage = help_of(name).splitlines()[0]
    assert re.fullmatch(rf"Usage: actstore {name} \[OPTIONS\]( [\[{{]?[A-Z][\w.]*[\]}}]?\.*)?", usage)


def test_the_extract_program_has_the_same_help(help_of):
    text = help_of(program=extract_main)
    assert text.splitlines()[0] == "Usage: extract [OPTIONS]"
    assert flags_by_title(text) == flags_by_title(help_of("extract"))


def test_flags_are_grouped_by_the_class_that_declares_them(help_of):
    extract = flags_by_title(help_of("extract"))
    probe = flags_by_title(help_of("probe"))
    assert extract["Where the work runs"] == probe["Where the work runs"] == ["--workers", "--gpus", "--scheduler"]
    assert {"--limit", "--encoding"} <= set(extract["Reading the data"])
    assert "--layers" in extract["What to store"]
    assert "--layers" in probe["Which activations"]


def test_a_new_class_of_settings_gets_a_group_of_its_own(help_of):
    @dataclass(frozen=True, kw_only=True)
    class RowNormSettings(Placement):
        order: int = setting(2, "The order of the norm.", "N")

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command("norms", cls=GroupedHelpCommand)(with_flags(lambda **settings: None, RowNormSettings))
    assert flags_by_title(help_of(program=app)) == {
        "Main options": ["--help"],
        "Row norm settings": ["--order"],
        "Where the work runs": ["--workers", "--gpus", "--scheduler"],
    }


def test_every_title_belongs_to_a_class_that_exists(commands):
    def names_below(parent):
        return {parent.__name__}.union(*map(names_below, parent.__subclasses__()))

    assert set(GROUP_TITLES) <= names_below(Settings)


def test_every_flag_says_what_it_is_for(commands):
    for name, command in commands.items():
        helps = [option.help for option in options_of(command)]
        assert len(helps) == len(set(helps)), name
        for text in helps:
            assert text, name
            assert not text.startswith("Needed where there are several"), name
