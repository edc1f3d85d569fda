"""Known differences on real engines."""

import pytest

import harness
from benchmarks import patches
from harness.known.entries import row_of
from harness.known.files import read_known
from harness.report.saving import save_json
from harness.survey.run import CASES
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine


def upper_case(original, *arguments, **keywords):
    return original(*arguments, **keywords).upper()


def test_blooms_gelu_is_accepted_and_hides_no_second_fault(tmp_path):
    model, earlier = write_tiny("bloom", tmp_path / "bloom"), tmp_path / "earlier.json"
    first = harness.check(model, known="default", **CASES["text"])
    assert str(first).startswith("NOTHING NEW beside a known difference at stage model, decoder layer 0"), (
        first
    )
    assert read_known("default").mark(row_of(first, "bloom")).status == "known"
    save_json(first, earlier)
    with harness.VllmRunner(model, dtype="float32", enforce_eager=True) as engine:
        assert harness.check(model, candidate=engine, known=earlier, **CASES["text"])
        engine.apply_model(
            patches.wrap("vllm.v1.engine.detokenizer:FastIncrementalDetokenizer.decode_next", upper_case)
        )
        second = harness.check(model, candidate=engine, known=earlier, **CASES["text"])
    assert (second.exit_code, second.stage) == (1, "text"), second
    second.stage, second.location = first.stage, first.location
    assert "`text` at stage text" in read_known("default").mark(row_of(second, "bloom")).remark
