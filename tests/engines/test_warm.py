"""Warm launchers as real processes. A module of a few lines stands for the engine, to keep these quick."""

import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from commands import run, wait_for

from harness.checkpoints.stamps import first_change, sealed, stamp
from harness.core.errors import EngineError
from harness.runtime import warm, warm_store
from harness.runtime.environments import Environment
from harness.runtime.process import Worker, WorkerError
from harness.runtime.warm_store import running, warm_folder

ENGINE = """
import os
import early
try:
    import optional
except Exception:
    optional = None
AT_IMPORT = os.environ.get("KNOB")

class Backend:
    def describe(self):
        import late
        return dict(
            early=early.VALUE, late=late.VALUE, optional=bool(optional), knob=AT_IMPORT, pid=os.getpid(),
            folder=os.getcwd(), terminal=os.environ.get("TERM"), importer=early.PID,
        )
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "source"
    folder.mkdir()
    write(folder / "early.py", "import os; PID = os.getpid(); VALUE = 1")
    write(folder / "late.py", "VALUE = 1")
    write(folder / "engine.py", ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path / ("a long name " * 12)))
    monkeypatch.setattr(warm, "backend_module", lambda _: "engine")
    yield folder
    for kept in running():
        kept.stop()


def write(path, text):
    path.write_text(text)
    time.sleep(0.11)  # A file that is any newer than a launcher counts as changed during its import.


def connect():
    return warm.WarmLauncher("vllm", Environment(Path(sys.executable)))


def ask(worker):
    worker.send("load", 60)
    with pytest.raises(StopIteration) as end:
        next(worker.receive(60))
    return end.value.value


def command():
    """What an engine sees in one command."""
    with closing(connect()) as launcher, closing(Worker(launcher, "vLLM")) as worker:
        return ask(worker)


def test_the_next_command_only_forks_and_brings_its_own_surroundings(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "first")
    first = command()
    monkeypatch.delenv("TERM")
    monkeypatch.chdir(tmp_path)
    write(source / "late.py", "VALUE = 2")
    second = command()
    assert first["importer"] == second["importer"] == running()[0].about["pid"]
    assert first["pid"] != second["pid"]
    assert (first["terminal"], second["terminal"]) == ("first", None)
    assert (second["late"], second["folder"]) == (2, str(tmp_path))


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(source, capsys):
    command()
    path, before = source / "early.py", (source / "early.py").stat()
    write(path, path.read_text().replace("VALUE = 1", "VALUE = 2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert command()["early"] == 2
    assert f"{path} has changed" in capsys.readouterr().err
    wait_for(lambda: len(running()) == 1, seconds=10)


def test_a_hard_link_that_comes_and_goes_is_no_edit_and_hides_none(source):
    first, path, link = command(), source / "early.py", source / "link"
    before = path.stat()
    for change in (lambda: os.link(path, link), link.unlink):
        change()
        assert command()["importer"] == first["importer"]
    with closing(connect()) as launcher, closing(Worker(launcher, "vLLM")) as worker:
        worker.send("runtime.worker.reads:news", 60)
        with pytest.raises(StopIteration) as end:
            next(worker.receive(60))
    assert first_change({str(path): end.value.value["files"][str(path)]}) is None

    write(path, path.read_text().replace("VALUE = 1", "VALUE = 2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.link(path, link)
    assert command()["early"] == 2


def test_a_file_that_changed_since_its_stamp_gets_no_seal(tmp_path):
    (file := tmp_path / "a").write_text("1")
    known = stamp(str(file))
    file.write_text("22")
    assert sealed(str(file), known) == known


def test_an_edit_during_the_import_is_seen(source):
    edit = "open(__file__, 'w').write('import os; PID = os.getpid(); VALUE = 2')"
    write(source / "early.py", f"import os; PID = os.getpid(); VALUE = 1; {edit}")
    assert [command()["early"], command()["early"]] == [1, 2]


@pytest.mark.parametrize("was", [None, "1 / 0"], ids=["missing", "broken"])
def test_a_module_that_the_engine_went_without_is_seen(source, was):
    if was:
        write(source / "optional.py", was)
    assert not command()["optional"]
    write(source / "optional.py", "")
    assert command()["optional"]


def test_an_installed_package_and_its_entry_points_are_seen(source):
    importers = [command()["importer"]]
    (source / "new-1.dist-info").mkdir()
    for text in ("", "[other]\na = b:c"):
        write(source / "new-1.dist-info" / "entry_points.txt", text)
        importers.append(command()["importer"])
    assert len(set(importers)) == 3


def test_each_value_of_a_variable_has_its_launcher(source, monkeypatch, capsys):
    seen = []
    for value in ("secret one", "secret two", "secret one"):
        monkeypatch.setenv("KNOB", value)
        seen.append(command())
        assert seen[-1]["knob"] == value
    assert seen[0]["importer"] == seen[2]["importer"]
    assert "differs in KNOB." in capsys.readouterr().err
    assert not any(b"secret one" in path.read_bytes() for path in warm_folder().glob("*/*.json"))


def test_a_relative_import_path_follows_the_folder(source, tmp_path, monkeypatch):
    other = shutil.copytree(source, tmp_path / "other")
    write(other / "early.py", "PID = 0; VALUE = 2")
    monkeypatch.setenv("PYTHONPATH", ".")
    for folder, value in ((source, 1), (other, 2)):
        monkeypatch.chdir(folder)
        assert command()["early"] == value


def test_an_import_that_failed_is_reported_and_not_kept(source, tmp_path):
    write(source / "early.py", f"open({str(tmp_path / 'needed')!r}); PID = 0; VALUE = 1")
    with pytest.raises(WorkerError, match="FileNotFoundError"):
        command()
    failed = running()[0].about["pid"]
    (tmp_path / "needed").touch()
    assert command()["early"] == 1
    assert running()[-1].about["pid"] != failed


def test_commands_at_once_share_one_launcher(source):
    write(source / "early.py", "import os, time; time.sleep(1); PID = os.getpid(); VALUE = 1")
    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(lambda _: command(), range(4)))
    assert len({one["importer"] for one in seen}) == len(running()) == 1
    assert len({one["pid"] for one in seen}) == 4


def test_a_killed_launcher_harms_neither_its_engine_nor_the_next_command(source):
    with closing(connect()) as launcher, closing(Worker(launcher, "vLLM")) as worker:
        first = ask(worker)
        assert launcher.alive
        running()[0].process.kill()
        wait_for(lambda: not launcher.alive, seconds=10)
        assert ask(worker) == first
    assert command()["importer"] != first["importer"]
    assert len(list(warm_folder().glob("launcher-*"))) == 1


def test_it_listens_only_on_a_socket_of_its_owners(source):
    command()
    [kept] = running()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (warm_folder(), kept.home / "socket")]
    assert modes == [0o700, 0o600]
    assert not kept.process.net_connections("inet")
    wait_for(lambda: not kept.process.children(), seconds=10)
    warm_folder().chmod(0o755)
    with pytest.raises(EngineError, match="Others can open"):
        command()
    warm_folder().chmod(0o700)


def test_it_ends_when_idle_but_not_while_in_use(source, monkeypatch):
    monkeypatch.setattr(warm, "IDLE_SECONDS", 0.1)
    with closing(connect()) as launcher:
        wait_for(running()[0].imported, seconds=30)
        time.sleep(1.5)
        assert launcher.alive
        [kept] = running()
    wait_for(lambda: kept.process is None, seconds=10)
    assert not kept.home.exists()


def test_launchers_do_not_pile_up(source, monkeypatch):
    monkeypatch.setattr(warm, "IDLE_LAUNCHERS", 1)
    importers = []
    for value in "abc":
        monkeypatch.setenv("KNOB", value)
        importers.append(command()["importer"])
        wait_for(lambda: running()[-1].idle_since, seconds=10)
    wait_for(lambda: [kept.about["pid"] for kept in running()] == importers[1:], seconds=10)


def test_status_and_stop(source):
    assert run("warm", "status") == (0, "No engine is being kept warm.\n")
    importer = psutil.Process(command()["importer"])
    assert f"vLLM, process {importer.pid}: idle, ends in 20 min" in run("warm", "status")[1]
    assert run("warm", "stop") == (0, f"Stopped vLLM, process {importer.pid}\n")
    importer.wait(10)
    assert run("warm", "stop") == (0, "No engine was being kept warm.\n")


def test_stop_spares_a_process_that_has_a_dead_launchers_id(source):
    command()
    [kept] = running()
    kept.stop()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        warm_store.Kept(kept.home, {**kept.about, "pid": other.pid}).stop()
        assert other.poll() is None


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_an_import_that_starts_cuda_is_not_kept(source, monkeypatch, starts_cuda):
    monkeypatch.setattr(warm, "has_nvidia_gpu", lambda: True)
    write(source / "torch.py", f"class cuda: is_initialized = lambda: {starts_cuda}")
    write(source / "early.py", "import os, torch; PID = os.getpid(); VALUE = 1")
    seen = command()
    assert (seen["importer"] == seen["pid"]) == starts_cuda
    assert ("saves no time" in running()[0].describe()) == starts_cuda
