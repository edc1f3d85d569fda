"""`python -m benchmarks.known` records what an entry showed, and no more than the run could show."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import known as command
from harness.core.result import Location
from harness.known.entries import Entry
from harness.known.files import SHIPPED, read_known
from harness.known.history import History
from harness.known.survey import Row, Surveyed

OLDER = {"candidate": "vllm 0.32.0", "reference": "transformers 5.19.0"}
NEWER = {"candidate": "vllm 0.36.0", "reference": "transformers 5.27.1"}
ENTRY = Entry(
    "a", verdict="different", stage="model", location=Location("head"), mean_error=0.01, versions=OLDER
)
SAME = replace(ENTRY, versions=NEWER)
AGREES = Row("a", verdict="equivalent", versions=NEWER)


@pytest.mark.parametrize(
    ("entry", "row", "outcome", "words"),
    [
        (ENTRY, SAME, "seen", ""),
        (ENTRY, AGREES, "gone", "agree"),
        (
            ENTRY,
            replace(AGREES, dtype="bfloat16", mean_error=0.02),
            "could not run",
            "in bfloat16 with too much rounding",
        ),
        (ENTRY, replace(SAME, mean_error=0.0105), "changed", "head, by 0.0105"),
        (ENTRY, replace(AGREES, verdict="error", reason="No kernel"), "could not run", "No kernel"),
        (replace(ENTRY, history=History(fixed="vllm 0.33.0")), SAME, "changed", "had been fixed"),
    ],
)
def test_an_outcome(entry, row, outcome, words):
    found, note = command.judged(entry, row)
    assert (found, words in note) == (outcome, True)


def test_a_file_gains_its_runs_in_pieces_and_covers_no_version_that_was_not_run(tmp_path, monkeypatch):
    file = shutil.copy(Path(__file__).parents[1] / "data" / "known-format-1.json", tmp_path)
    before, ran = read_known(file).architectures, []

    def survey(listed, *_):
        ran.append(listed[0].model_type)
        yield [Surveyed(replace(next(one for one in before if one.name == listed[0].name), versions=NEWER))]

    monkeypatch.setattr(command, "survey", survey)
    monkeypatch.setattr(command, "catalogue", lambda *_: [replace(AGREES, device="cpu")])
    for words in (["--match=bloom"], ["--minutes=0"], ["--match=bloom|dbrx"]):
        assert CliRunner().invoke(command.main, [file, *words], catch_exceptions=False).exit_code == 0
    after = read_known(file)
    outcomes = {one.model_type: [run.outcome for run in one.history.runs] for one in after.architectures}
    assert outcomes == {"afmoe": ["not run"], "bloom": ["seen"], "dbrx": ["seen"], "mamba2": ["not run"]}
    assert ran == ["bloom", "dbrx"]
    assert [replace(one, history=History(only_as_seen=True)) for one in after.architectures] == before
    statuses = [after.mark(replace(one, versions=NEWER)).status for one in before]
    assert statuses == ["new", "known", "known", "new"]


def test_the_shipped_file_is_as_the_command_writes_it():
    assert command.as_text(json.loads(SHIPPED.read_text())) == SHIPPED.read_text()
