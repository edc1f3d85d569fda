"""Probing the GPUs, with made-up answers from nvidia-ml-py and from nvidia-smi."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from made_up_gpus import without_nvml

from harness import EngineError, doctor
from harness.runtime.devices import Gpu, gpu_memory, has_nvidia_gpu, total_memory, visible_gpus

MIB = 1 << 20
REMEDY = 'CUDA_VISIBLE_DEVICES="" to use the CPU'
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
ERRORS = ("LibraryNotFound", "DriverNotLoaded", "NoPermission", "NotSupported", "GpuIsLost", "Unknown")


class Nvml:
    """The part of nvidia-ml-py that is used. A device's `fails` maps a call to the error that it raises."""

    class NVMLError(Exception):
        pass

    def __init__(self):
        self.devices = [
            SimpleNamespace(uuid="GPU-aa", name="One", free=100 * MIB, total=200 * MIB, fails={}),
            SimpleNamespace(uuid=b"GPU-bb", name=b"Two", free=300 * MIB, total=400 * MIB, fails={}),
        ]
        self.fails, self.starts, self.open = {}, 0, 0
        for name in ERRORS:
            setattr(self, f"NVMLError_{name}", type(name, (self.NVMLError,), {}))

    def _answer(self, call, owner):
        if name := owner.fails.get(call):
            raise getattr(self, f"NVMLError_{name}")(name)
        return owner

    def nvmlInit(self):
        self._answer("init", self)
        self.starts, self.open = self.starts + 1, self.open + 1

    def nvmlShutdown(self):
        self.open -= 1

    def nvmlDeviceGetCount(self):
        return len(self.devices)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._answer("handle", self.devices[index])

    def nvmlDeviceGetMemoryInfo(self, device):
        return self._answer("memory", device)

    def nvmlDeviceGetUUID(self, device):
        return device.uuid

    def nvmlDeviceGetName(self, device):
        return device.name


@pytest.fixture(autouse=True)
def smi(tmp_path, monkeypatch):
    """Takes the script of nvidia-smi, which is otherwise missing."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    without_nvml(monkeypatch)

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def nvml(smi, monkeypatch):
    smi("exit 1")
    monkeypatch.setitem(sys.modules, "pynvml", library := Nvml())
    yield library
    assert library.open == 0


def test_the_gpus_are_probed_once_and_their_free_memory_each_time(nvml, monkeypatch):
    assert visible_gpus() == [Gpu("0", "GPU-aa", 200 * MIB, "One"), Gpu("1", "GPU-bb", 400 * MIB, "Two")]
    assert total_memory() == 600 * MIB
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (has_nvidia_gpu(), total_memory(), nvml.starts) == (True, 400 * MIB, 1)
    assert gpu_memory() == [(300 * MIB, 400 * MIB)]
    nvml.devices[1].free = 5
    assert gpu_memory() == [(5, 400 * MIB)]
    nvml.devices.pop()
    with pytest.raises(EngineError, match="GPU 1 no longer answers"):
        gpu_memory()


def test_nvidia_smi_too_is_asked_again_only_for_free_memory(smi):
    smi("echo '0, GPU-aa, 100, 200, One'")
    assert has_nvidia_gpu()
    smi("echo '0, GPU-aa, 7, 200, Another'")
    assert (visible_gpus()[0].name, gpu_memory()) == ("One", [(7 * MIB, 200 * MIB)])


def test_nvml_with_no_driver_is_no_gpu(nvml):
    nvml.fails["init"] = "DriverNotLoaded"
    assert (has_nvidia_gpu(), gpu_memory(), total_memory()) == (False, [], psutil.virtual_memory().total)


def test_nvml_with_no_device_is_no_gpu(nvml):
    nvml.devices.clear()
    assert not has_nvidia_gpu()


def test_nvidia_smi_answers_where_nvml_lacks_its_library(nvml, smi):
    nvml.fails["init"] = "LibraryNotFound"
    smi("echo '0, GPU-cc, 1, 2, Three'")
    assert visible_gpus() == [Gpu("0", "GPU-cc", 2 * MIB, "Three")]


@pytest.mark.parametrize("call", ["init", "handle", "memory"])
def test_any_other_failure_of_nvml_is_an_error(nvml, call):
    nvml.fails[call] = nvml.devices[1].fails[call] = "GpuIsLost"
    with pytest.raises(EngineError, match=f"GpuIsLost.*{REMEDY}"):
        has_nvidia_gpu()


def test_a_gpu_that_is_not_this_users_has_no_number(nvml):
    nvml.devices[0].fails["handle"] = "NoPermission"
    assert visible_gpus() == [Gpu("0", "GPU-bb", 400 * MIB, "Two")]
    nvml.devices[1].fails["handle"] = "NoPermission"
    with pytest.raises(EngineError, match="may open none"):
        gpu_memory()


def test_shared_memory_and_mig_slices(nvml, monkeypatch):
    nvml.devices[0].fails["memory"], nvml.devices[1].fails["memory"] = "NotSupported", "NoPermission"
    assert [total for _, total in gpu_memory()] == [psutil.virtual_memory().total] * 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    assert (has_nvidia_gpu(), gpu_memory()) == (True, [])


@pytest.mark.parametrize("code", [6, 9, 12])
def test_nvidia_smi_with_no_device_or_no_driver_is_no_gpu(smi, code):
    smi(f"exit {code}")
    assert not has_nvidia_gpu()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (MISMATCH, "18 and said: .* version mismatch"),
        ("echo '0, GPU-aa, 1, 2, One'; echo 'GPU is lost' >&2; exit 15", "GPU is lost"),
        ("printf 'what \\377'", "said: what"),
        ("", "said: nothing"),
    ],
)
def test_any_other_failure_of_nvidia_smi_is_an_error_and_its_remedy_works(smi, monkeypatch, script, cause):
    smi(script)
    with pytest.raises(EngineError, match=f"{cause}.*{REMEDY}"):
        has_nvidia_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (has_nvidia_gpu(), gpu_memory()) == (False, [])


def test_the_doctor_lists_the_gpus(nvml, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path))
    assert "Two, 314.6 MB free of 419.4 MB" in doctor.report()


def test_the_doctor_reports_a_broken_driver_with_the_rest(smi, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path))
    smi(MISMATCH)
    report = doctor.report()
    assert all(words in report for words in ("version mismatch", REMEDY, "logical cores", "Caches"))


def test_the_set_up_script_probes_with_no_package_installed(smi):
    script = Path(__file__).parents[2] / "scripts" / "set_up.py"
    code = f"import runpy; print(runpy.run_path({str(script)!r})['has_gpu']())"
    command = [sys.executable, "-I", "-S", "-c", code]
    smi("echo '0, GPU-aa, 1, 2, One'")
    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"
    smi(MISMATCH)
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, REMEDY in done.stderr, "Traceback" in done.stderr) == (1, True, False)
