"""`--known` lets a check pass on the differences that it lists, and on no other."""

import json
from dataclasses import replace

import pytest
from made_up import evidence, pair, trace

import harness
from harness.checkpoints.checkpoint import Checkpoint
from harness.compare.pairing import scored_pair
from harness.core.request import Request
from harness.core.result import Location
from harness.known.fitting import Scene
from harness.report.html import render_html
from harness.report.saving import save_json
from harness.report.worded import result_of
from harness.running.accept import read_listing, settle
from harness.running.causes import name_causes


def accepted(found, known, folder, location=None, lengths=None, transformers="5.19.0", **config):
    """The result of made-up evidence on the versions that the shipped list is for."""
    found = replace(
        found,
        reference=replace(found.reference, version=transformers),
        candidate=replace(
            found.candidate,
            version=found.candidate.version or "0.32.0",
            device="cpu",
            settings={"implementation": "vllm"},
        ),
    )
    (folder / "config.json").write_text(json.dumps(config))
    result = result_of(found)
    result.location = location
    list(name_causes(result, found))
    read_listing(known).mark(result, Scene(Checkpoint("model", folder), dict(enumerate(lengths or [40] * 9))))
    settle(result, found)
    return result


def saved(found, folder):
    save_json(result_of(found), folder / "earlier.json")
    return folder / "earlier.json"


def test_the_same_difference_passes_and_every_view_says_so(tmp_path):
    found = evidence([pair(0.1), pair()])
    result = accepted(found, saved(found, tmp_path), tmp_path)
    assert (result.verdict, result.exit_code, bool(result)) == ("different", 0, True)
    assert str(result).startswith("NOTHING NEW beside a known difference at stage model: model")
    assert "known: case 0, token" in str(result)
    assert "Nothing new</span> <span>beside a known difference at stage model" in render_html([result])
    assert "1 with only known differences" in render_html([result, result_of(evidence([pair()]))])
    assert (result.to_json()["nothing_new"], result.to_json()["findings"][0]["known"]) == (True, True)


@pytest.mark.parametrize(
    "pairs",
    [
        [pair(0.2), pair()],
        [pair(0.01), pair()],
        [pair(0.103), pair()],
        [pair(0.1), pair(0.1)],
        [pair(0.1, text="A"), pair()],
        [pair(0.1), pair(prompt_ids=[7, 9])],
    ],
    ids=[
        "larger",
        "another that is smaller",
        "a small one on top",
        "another case",
        "later stage",
        "earlier stage",
    ],
)
def test_any_other_difference_fails(tmp_path, pairs):
    result = accepted(evidence(pairs), saved(evidence([pair(0.1), pair()]), tmp_path), tmp_path)
    assert (result.exit_code, bool(result), str(result)[:9]) == (1, False, "DIFFERENT")


@pytest.mark.parametrize(("text", "code"), [("b", 0), ("c", 1)])
def test_a_known_text_is_that_text(tmp_path, text, code):
    known = saved(evidence([pair(text="b")]), tmp_path)
    assert accepted(evidence([pair(text=text)]), known, tmp_path).exit_code == code


def test_another_models_file_lists_nothing(tmp_path):
    found = evidence([pair(0.1)])
    other = replace(found, terms=replace(found.terms, model="other"))
    assert accepted(found, saved(other, tmp_path), tmp_path).exit_code == 1


def test_a_pytest_runs_file_is_read(tmp_path):
    found = evidence([pair(0.1)])
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "results": [result_of(found).to_json()]}))
    assert accepted(found, tmp_path / "run.json", tmp_path)


def test_a_known_difference_does_not_switch_the_guards_off(tmp_path):
    flat = evidence([scored_pair(trace(best=-6.9), trace(best=-6.9, text="b"))])
    result = accepted(flat, saved(flat, tmp_path), tmp_path)
    assert result.exit_code == 3
    assert "logits are flat" in result.errors[0]


def test_a_failed_gate_is_never_known(tmp_path):
    found = evidence([pair(0.5)] * 8, gates={"max_kl": 1e-4})
    result = accepted(found, saved(found, tmp_path), tmp_path)
    assert (result.exit_code, "accepts no failed gate" in result.notes[-1]) == (1, True)


def test_an_error_after_the_verdict_still_fails(tmp_path):
    found = evidence([pair(0.1)])
    result = accepted(found, saved(found, tmp_path), tmp_path)
    result.verdict = "error"
    assert (result.exit_code, bool(result), str(result)[:5]) == (3, False, "ERROR")


@pytest.mark.parametrize(
    ("model_type", "candidate", "location", "code"),
    [
        ("olmoe", pair(0.7), None, 0),
        ("olmoe", pair(0.01), None, 1),
        ("olmoe", pair(0.01), Location("decoder", 9, "mlp"), 0),
        ("olmoe", pair(2.0), Location("decoder", 0, "mlp"), 1),
        ("olmoe", pair(0.7), Location("head"), 1),
        ("olmoe", pair(0.7, text="A"), None, 1),
        ("llama", pair(0.7), None, 1),
    ],
)
def test_a_surveys_row_covers_a_model_of_its_type(tmp_path, model_type, candidate, location, code):
    config = {"model_type": model_type, "norm_topk_prob": True}
    assert accepted(evidence([candidate]), "default", tmp_path, location, **config).exit_code == code


@pytest.mark.parametrize(
    ("error", "location", "code"),
    [(0.7, Location("decoder", 9, "mlp"), 0), (0.7, None, 1), (0.01, Location("decoder", 9, "mlp"), 1)],
)
def test_in_versions_where_a_row_was_not_seen_both_place_and_size_must_fit(tmp_path, error, location, code):
    found = evidence([pair(error)])
    found = replace(found, candidate=replace(found.candidate, version="0.33.0"))
    result = accepted(found, "default", tmp_path, location, model_type="olmoe", norm_topk_prob=True)
    assert result.exit_code == code
    assert any("had not been seen with vllm 0.33.0" in note for note in result.notes) == (not code)


@pytest.mark.parametrize(("version", "code"), [("5.22.0", 0), ("5.23.0", 1)])
def test_a_check_accepts_no_row_that_has_been_fixed(tmp_path, version, code):
    place, config = Location("decoder", 0, "mixer"), {"model_type": "mamba2", "n_groups": 8}
    result = accepted(evidence([pair(0.9)]), "default", tmp_path, place, transformers=version, **config)
    assert result.exit_code == code


def test_a_check_accepts_no_row_that_has_no_size(tmp_path):
    config = {"model_type": "afmoe", "tie_word_embeddings": True}
    assert accepted(evidence([pair(3.0)]), "default", tmp_path, Location("head"), **config).exit_code == 1


@pytest.mark.parametrize(("short", "code"), [(0.0, 0), (0.7, 1)])
def test_a_cause_past_a_window_covers_no_shorter_case(tmp_path, short, code):
    found, config = evidence([pair(short), pair(0.7)]), {"model_type": "cohere2", "sliding_window": 512}
    assert accepted(found, "default", tmp_path, lengths=[40, 600], **config).exit_code == code


@pytest.mark.parametrize(
    ("errors", "setup", "code"),
    [
        ((3, 0, 0), {}, 0),
        ((3, 0.1, 0), {}, 1),
        ((3, 0, 0.1), {}, 1),
        ((3, 0, 0), {"arguments": {"engine": {"max_loras": 2}}}, 1),
        ((3, 0, 0), {"version": "0.33.0"}, 1),
    ],
)
def test_the_last_slot_covers_only_the_base_model_in_a_full_batch(tmp_path, errors, setup, code):
    found = evidence([*map(pair, errors)], requests=[Request(prompt="a", adapter=a) for a in (None, 0, None)])
    found.jobs[2] = replace(found.jobs[2], schedule="warm")
    result = accepted(replace(found, candidate=replace(found.candidate, **setup)), "default", tmp_path)
    assert result.exit_code == code
    assert (result.findings[0].known_cause == "lora-last-slot") == (not setup and not errors[2])


def test_after_an_adapter_of_the_head_the_last_slot_covers_a_later_request(tmp_path):
    requests = [Request(prompt="a", adapter=adapter) for adapter in (None, 0, None)]
    found = evidence([*map(pair, (3, 0, 0.1))], requests=requests, adapts_head=True)
    found.jobs[2] = replace(found.jobs[2], schedule="warm")
    assert accepted(found, "default", tmp_path).exit_code == 0


@pytest.mark.parametrize("text", [None, "", "[]", "{", '{"format": 1}', '{"architectures": 3}'])
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path, text):
    if text is not None:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(harness.InputError, match=r"a\.json.*`default`"):
        harness.check("./no/such/model", known=tmp_path / "a.json")
