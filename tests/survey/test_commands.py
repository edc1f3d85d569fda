"""What a survey prints of a row: commands that work twice in one folder, and every error."""

import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from harness.cli.tools import tiny
from harness.core.errors import InputError
from harness.core.result import Explanation, Result
from harness.known.survey import Row
from harness.survey import run
from harness.tiny import write_tiny


def commands_of(result):
    return [result.command, result.explanation.reproduce]


@pytest.mark.parametrize(
    ("model_type", "kind", "variant"),
    [("llama", "text", "attention_bias"), ("bert", "pooling", "embed"), ("idefics3", "vision", None)],
)
def test_a_rows_commands_write_their_checkpoint_again(tmp_path, monkeypatch, model_type, kind, variant):
    def checked(options):
        command = f"vllm-parity check {options.model}"
        return Result(str(options.model), command=command, explanation=Explanation(reproduce=command))

    monkeypatch.setattr(run, "HfEngine", lambda: SimpleNamespace(call=lambda *_, **__: None))
    monkeypatch.setattr(run, "run_check", checked)
    monkeypatch.chdir(tmp_path)
    [found] = run.survey_type(Row(model_type, variant, verdict="error", kind=kind), False, {})
    for command in commands_of(found.result):
        writes, checks = map(shlex.split, command.split(" && "))
        done = CliRunner().invoke(tiny, writes[2:])
        assert done.exit_code == 0, done.exception
        assert (tmp_path / checks[2] / "config.json").is_file()


def test_a_folder_that_holds_anything_else_is_refused_and_kept(tmp_path):
    folder = write_tiny("llama", tmp_path / "tiny")
    with pytest.raises(InputError, match="another checkpoint"):
        write_tiny("llama", folder, seed=1)
    assert write_tiny("llama", folder) == folder
    (folder / "notes").write_text("mine")
    with pytest.raises(InputError, match="another checkpoint"):
        write_tiny("llama", folder)
    assert ((folder / "notes").read_text(), [*tmp_path.iterdir()]) == ("mine", [folder])


@pytest.mark.engine
@pytest.mark.extended
def test_a_rows_commands_show_its_difference_twice(tmp_path):
    [[found]] = run.survey([Row("bloom", verdict="error", kind="text")], False, {}, 1)
    own = f'vllm-parity() {{ {shlex.quote(sys.executable)} -m harness "$@"; }}; '
    for command in commands_of(found.result) * 2:
        done = subprocess.run(["bash", "-c", own + command], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, "DIFFERENT at stage model" in done.stdout) == (1, True), done.stderr


def test_a_type_that_fails_in_both_dtypes_has_both_errors(monkeypatch):
    errors = {
        "auto": "It has no float32 kernels. Use --dtype bfloat16.\nIts log",
        "bfloat16": "No such kernel.",
    }
    monkeypatch.setattr(run, "HfEngine", lambda: SimpleNamespace(call=lambda *_, **__: None))
    monkeypatch.setattr(run, "run_check", lambda options: Result("tiny", errors=[errors[options.dtype]]))
    [found] = run.survey_type(Row("llama", verdict="error", kind="text"), False, {})
    assert found.row.reason.endswith("Use --dtype bfloat16. In bfloat16 it fails too: No such kernel.")
