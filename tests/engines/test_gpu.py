"""Transformers and the measuring of noise on CUDA. These need a GPU, but neither vLLM nor the Hub."""

import pytest

import harness
from benchmarks.faults import FAULTS, where_found
from harness.core.options import Options
from harness.running.record import record
from harness.runtime.devices import visible_gpus

pytestmark = pytest.mark.gpu

FAMILIES = ["llama", "llava", "llava-next", "llava-onevision", "qwen2-vl", "chameleon", "florence2"]
SETUPS = [(family, dtype) for family in FAMILIES for dtype in ("float32", "bfloat16", "float16")]
SETUPS.remove(("florence2", "bfloat16"))  # Rounding moves it by about a nat, so a check gives no verdict.
EDITS = [fault for fault in FAULTS if fault.edit and fault.stage == "model"]


@pytest.fixture(autouse=True)
def gpu():
    assert visible_gpus(), "These tests need an NVIDIA GPU."
    return visible_gpus()[0]


@pytest.mark.parametrize(("family", "dtype"), SETUPS)
def test_the_gpu_agrees_with_a_cpu(find_model, gpu, tmp_path, monkeypatch, family, dtype):
    model, on_cpu = find_model(f"tiny {family}"), tmp_path / "cpu.parity"
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        record(Options(model, candidate="hf", dtype=dtype), on_cpu)
    scored, generated = (
        harness.check(model, candidate=on_cpu),
        harness.check(model, reference=on_cpu, candidate="hf"),
    )
    for result, there, here in (
        (scored, scored.reference, scored.candidate),
        (generated, generated.candidate, generated.reference),
    ):
        assert result, str(result)
        assert (there.device, here.device, result.allowance.source) == (gpu.name, "cpu", "measured")


@pytest.mark.parametrize("fault", EDITS, ids=lambda fault: fault.name)
def test_a_fault_is_found_and_placed(models, fault):
    result = fault.check(models, candidate="hf", explain=True)
    assert (result.stage, where_found(result)) == ("model", fault.where), str(result)
