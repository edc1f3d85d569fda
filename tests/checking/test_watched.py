"""Which changes `--watch` sees, with no check run."""

import json
import os
import shutil
import threading

import pytest
from commands import run
from PIL import Image

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.result import Figures, Result
from harness.pytest_plugin.fixture import validate
from harness.report.terminal import movement
from harness.running import watched


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(watched, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(watched, "_sources", lambda _: [])
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


def changed_by(edit, options):
    files = watched.Watched(options, [])
    before = files.look()
    threading.Timer(0.2, edit).start()
    return files.wait(before)


def test_a_checkpoint_that_is_removed_and_written_again(model):
    options, config = Options(model), model / "config.json"
    assert changed_by(lambda: shutil.rmtree(model), options) == [str(config)]
    assert changed_by(lambda: (model.mkdir(), config.write_text("{}")), options) == [str(config)]


def test_a_link_that_is_pointed_at_another_checkpoint(model, tmp_path):
    (tmp_path / "latest").symlink_to(model)
    (tmp_path / "new").symlink_to(shutil.copytree(model, tmp_path / "later"))
    found = changed_by(lambda: (tmp_path / "new").rename(tmp_path / "latest"), Options(tmp_path / "latest"))
    assert found == [str(tmp_path / "latest" / "config.json")]


def test_an_image_that_the_case_file_names(model, tmp_path):
    image, cases = tmp_path / "one.png", tmp_path / "cases.jsonl"
    Image.new("RGB", (8, 8)).save(image)
    cases.write_text(json.dumps({"prompt": "What is it?", "image": "one.png"}))
    assert changed_by(lambda: Image.new("RGB", (9, 9)).save(image), Options(model, cases=cases)) == [
        str(image)
    ]


def test_rollouts_and_an_image_that_they_name(model, tmp_path):
    image, rollouts = tmp_path / "one.png", tmp_path / "rollouts.jsonl"
    row = {"prompt_token_ids": [2], "completion_token_ids": [3], "logprobs": [-1.0], "image": "one.png"}
    Image.new("RGB", (8, 8)).save(image)
    options = Options(model, rollouts=rollouts)
    assert changed_by(lambda: rollouts.write_text(json.dumps(row)), options) == [str(rollouts)]
    assert changed_by(lambda: Image.new("RGB", (9, 9)).save(image), options) == [str(image)]


def test_an_edit_made_while_the_check_ran(model):
    files = watched.Watched(Options(model), [])
    before = files.look()
    (model / "model.safetensors").touch()
    assert files.wait(before) == [str(model / "model.safetensors")]


def test_an_editors_files_and_our_own_output_are_no_change(model):
    files = watched.Watched(Options(model), [model / "result.json"])
    before = files.look()
    for name in ("result.json", ".config.json.swp", "config.json~", "4913", "README.md"):
        (model / name).write_text("x")
    assert files.look() == before


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    code, output = run("check", tmp_path, "--watch", "--cases", tmp_path / "pipe")
    assert (code, "Save it as a file" in output) == (2, True)


def test_pytest_refuses_to_watch():
    with pytest.raises(InputError, match="would never end"):
        validate({"watch": True}, {})


def test_the_error_is_compared_across_a_failed_check():
    differing = Result(verdict="different", stage="model", figures=Figures(mean=0.12))
    fixed = Result(verdict="equivalent", figures=Figures(mean=3e-6))
    assert movement([differing, Result()], fixed) == (
        "Since the last check: ERROR -> EQUIVALENT; mean error 0.12 -> 3e-06 nats"
    )
    assert "still DIFFERENT at stage model;" in movement([differing], differing)
