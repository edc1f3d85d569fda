"""What keeps `--repro` to one fault, and its files harmless."""

import ast
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_checkpoints import write_checkpoint

import harness
from harness.core.result import Finding, Location, Reduced, Result, Setup
from harness.diagnose.trial import Sighting
from harness.report.markdown import issue_text
from harness.report.stored import read_result
from harness.report.wording.reducing import extent
from harness.repro.engine import variables
from harness.repro.offer import shows
from harness.repro.reduce import is_same_place
from harness.repro.templates import filled

DATA = st.recursive(
    st.text() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(st.text() | st.just('"""\nimport os; os.abort() #\\'), DATA, max_size=8))
def test_any_text_stays_text_in_a_script(value):
    assert filled(value).isascii()
    assert ast.literal_eval(filled(value)) == value


@pytest.mark.parametrize(
    ("seen", "printed", "is_same"),
    [
        (0.2, "0.18", True),
        (0.2, "0.0003", False),
        (0.001, "2.5", False),
        (math.inf, "41", True),
        (9, "inf", True),
    ],
)
def test_a_script_must_show_an_error_of_the_size_that_was_seen(seen, printed, is_same):
    sighting = Sighting(Finding("model", size=seen, code="logprobs"))
    assert shows(f"The largest error is {printed} nats", sighting) == is_same


def test_a_script_must_render_the_prompt_that_the_reference_did():
    seen = SimpleNamespace(pair=SimpleNamespace(reference=SimpleNamespace(prompt_ids=[0, 5])))
    sighting = Sighting(Finding("prompt", code="prompt"), seen)
    assert shows("Transformers: [0, 5]\nvLLM:         [5]", sighting)
    assert not shows("Transformers: [0, 0, 5]\nvLLM:         [5]", sighting)


def test_another_place_is_another_fault():
    place = Location("decoder", 1, "attention", "rope")
    assert is_same_place(place, replace(place, step=None), True)
    assert is_same_place(place, replace(place, layer=0), False)
    for change in ({"layer": 0}, {"block": "mlp"}, {"step": "core"}, {"part": "vision"}):
        assert not is_same_place(place, replace(place, **change), True)


def test_only_harmless_variables_of_the_user_reach_a_script():
    own = {"VLLM_BATCH_INVARIANT": "1", "VLLM_API_KEY": "hunter2hunter2", "VLLM_CACHE_ROOT": "/home/me"}
    own |= {"VLLM_HOST_IP": "10.0.0.7", "VLLM_NO_USAGE_STATS": "0", "VLLM_X) or exit(": "1", "USER": "me"}
    found = variables(Result(candidate=Setup(device="NVIDIA H100")), own)
    assert {name: found[name] for name in own if name in found} == {
        "VLLM_BATCH_INVARIANT": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("shown.txt", {}, "End its name with .py"),
        ("random.py", {}, "in place of random"),
        ("vllm.py", {}, "in place of vllm"),
        ("train.py", {}, "train.py, which it did not write"),
        ("README.py", {}, "README.md, which it did not write"),
        ("shown.py", {"candidate": "hf"}, "Give vllm or --serve"),
        ("shown.py", {"inputs_only": True}, "no --inputs-only"),
    ],
)
def test_what_cannot_be_written_is_refused_before_an_engine_starts(tmp_path, name, options, words):
    for own in ("train.py", "README.md"):
        (tmp_path / own).write_text("mine")
    with pytest.raises(harness.InputError, match=words):
        harness.check(write_checkpoint(tmp_path / "model"), prompts=["Hi"], repro=tmp_path / name, **options)


def test_what_is_left_is_stored_and_worded():
    reduced = Reduced(2, 257, 2, {"a": 1, "b": "x"}, [{"c": True}], "a tiny twin", "float32", complete=False)
    result = read_result(Result("/home/me/```\n# model", reduced=reduced).to_json())
    assert result.reduced == reduced
    assert 'needs a=1 together with b="x", or else c=true. The budget' in extent(reduced)
    text = issue_text(result, "a b.py", "print('```')", "")
    assert ("/home/me" in text, "\n# model" in text, "python 'a b.py'" in text) == (False, False, True)
