"""What `--help` shows for the commands that take the declared options."""

import re
import shlex

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.core.options import FLAGS, USES, Options, given_options

COMMANDS = ["check", "record", "survey"]


def sections(command):
    """By heading, each flag with all that is said of it."""
    text = CliRunner().invoke(cli, [command, "--help"]).output
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {
        title: {entry.split()[0]: " ".join(entry.split()) for entry in re.split(r"(?m)^  --", body)[1:]}
        for title, body in found
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_shows_the_options_that_it_takes_under_their_headings(command):
    shown = {(title, name) for title, entries in sections(command).items() for name in entries}
    taken = {(USES[name].group.value, flag.name) for name, flag in FLAGS.items() if command in flag.commands}
    assert {(title, name) for title, name in shown if title != "Options"} == taken


def test_an_option_names_its_kinds_unless_it_is_for_all_that_the_command_runs():
    check, record = sections("check"), sections("record")
    assert check["Cases"]["suite"].endswith("[generate, pooling]")
    assert check["Generating"]["temperature"].endswith("[generate, rollouts]")
    assert record["Generating"]["temperature"].endswith("[generate]")
    assert "[" not in check["Running"]["keep-warm"] + record["Cases"]["suite"]


@pytest.mark.parametrize("name", [*COMMANDS, "bisect"])
def test_the_examples_are_shown_whole_and_can_be_parsed(name):
    command, text = cli.commands[name], CliRunner().invoke(cli, [name, "--help"]).output
    assert command.examples
    for line in command.examples.values():
        assert f"  {line}\n" in text
        Options("model", **given_options(command.make_context(name, shlex.split(line)[2:]).params))
