"""Stamps, manifests, and the pool's launchers. A module of a few lines stands for the engine."""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from commands import wait_for

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.stamps import argument_stamps, first_change, stamp
from harness.engines.hf.manifests import Manifest
from harness.runtime import process
from harness.runtime.environments import Environment
from harness.runtime.pool import Pool

ENGINE = """
import os, pathlib
import early
TABLE = pathlib.Path(early.__file__).with_name("table.yaml").read_text()

class Backend:
    def describe(self):
        import late
        pathlib.Path(early.__file__).with_name("own.log").write_text(".")
        pathlib.Path(early.__file__).with_name("own.log").read_text()
        return [early.VALUE, TABLE, os.getenv("KNOB"), len(dict(os.environ)), early.PID]
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    files = {"engine.py": ENGINE, "early.py": "import os; PID = os.getpid(); VALUE = 1", "table.yaml": "a"}
    for name, text in {**files, "late.py": ""}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("UNREAD", "1")
    monkeypatch.setattr(process, "backend_module", lambda _: "engine")
    monkeypatch.setattr(process, "has_nvidia_gpu", lambda: False)
    return tmp_path


@pytest.fixture
def ask(source):
    def answers(*methods):
        launcher = pool.launcher("vllm", Environment(Path(sys.executable)))
        with closing(process.Worker(launcher, "vLLM")) as worker:
            for method in methods:
                worker.send(method, 60)
                with pytest.raises(StopIteration) as end:
                    next(worker.receive(60))
        return end.value.value

    with closing(Pool()) as pool:
        yield answers


def test_a_worker_reports_what_it_imported_read_and_asked_for(source, ask):
    news = ask("load", "runtime.worker.reads:news")
    own = {Path(path).name for path in news["files"] if Path(path).parent == source}
    assert own == {"engine.py", "early.py", "late.py", "table.yaml"}
    assert str(process.PACKAGE / "runtime" / "worker" / "serve.py") in news["files"]
    assert ("KNOB" in news["variables"], "UNREAD" in news["variables"]) == (True, False)
    assert first_change(news["files"]) is None


@pytest.mark.parametrize(
    ("name", "text", "seen"), [("early.py", "PID = 0; VALUE = 2", [2, "a"]), ("table.yaml", "b", [1, "b"])]
)
def test_a_launcher_of_this_process_is_replaced_after_an_edit(source, ask, name, text, seen):
    assert ask("load") == ask("load")
    (source / name).write_text(text)
    assert ask("load")[:2] == seen


def test_a_hard_link_that_comes_and_goes_during_a_run_is_no_change(source, ask):
    news, file = ask("load", "runtime.worker.reads:news"), source / "early.py"
    before = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == before:
        os.link(file, source / "link")
        (source / "link").unlink()
    assert first_change(news["files"]) is None


def test_a_hard_link_is_no_change_and_a_write_is(tmp_path):
    (file := tmp_path / "a").write_text("1")
    stamps, before = {str(file): stamp(str(file))}, file.stat()
    os.link(file, tmp_path / "b")
    assert first_change(stamps) is None
    stamps = {str(file): stamp(str(file))}
    wait_for(lambda: file.write_text("2") and file.stat().st_ctime_ns != int(stamps[str(file)].split()[-1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_change(stamps) == str(file)


def test_a_folder_in_an_argument_is_watched_at_any_depth(tmp_path):
    stamps = argument_stamps({"speculative_config": {"model": str(tmp_path)}, "seed": 0, "mode": "a\0b"})
    (tmp_path / "notes.log").touch()
    assert first_change(stamps) is None
    (tmp_path / "tokenizer.json").touch()
    assert first_change(stamps) == str(tmp_path)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("speech_tokenizer/vocab.json", True),
        ("additional_chat_templates/a.jinja", True),
        ("step-5/vocab.json", False),
    ],
)
def test_a_checkpoints_identity_has_its_inner_tokenizers_and_templates(tmp_path, name, counts):
    for path in ("speech_tokenizer/tokenizer_config.json", "step-5/config.json", name):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("{}")
    before = Checkpoint("", tmp_path).identity
    (tmp_path / name).write_text("[]")
    assert (Checkpoint("", tmp_path).identity != before) == counts


def test_a_manifest_holds_by_content(tmp_path):
    (model := tmp_path / "model").mkdir()
    files = [tmp_path / "library.py", model / "table.csv"]
    for file in files:
        file.write_text("1")

    def found(folder=model, **variables):
        return Manifest.find(tmp_path, "key", folder, variables).path

    first = Manifest.find(tmp_path, "key", model, {})
    assert first.save({str(file): stamp(str(file)) for file in files}, {"KNOB"}, {})
    files[0].unlink()
    files[0].write_text("1")
    copy = shutil.copytree(model, tmp_path / "copy")
    assert found() == found(copy) == found(OTHER="1") == first.path
    assert found(KNOB="1") != first.path
    (copy / "table.csv").write_text("22")
    assert found(copy) != first.path
    files[0].write_text("22")
    assert found() != first.path


def test_a_manifest_takes_no_file_that_changed_after_it_was_read(tmp_path):
    (file := tmp_path / "library.py").write_text("1")
    read = {str(file): stamp(str(file))}
    file.write_text("22")
    assert not Manifest.find(tmp_path, "key", tmp_path / "model", {}).save(read, set(), {})
    assert not list(tmp_path.glob("*.json"))
