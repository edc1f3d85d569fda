"""Differences that the default suite reaches only because it is aimed."""

import harness
from benchmarks import edits
from harness.checkpoints.checkpoint import Checkpoint
from harness.tiny import write_tiny
from harness.tiny.shared.text import write_text_model


def test_a_known_difference_behind_a_window_is_reached(models):
    write_tiny("cohere2", models / "cohere2")
    edits.set_config(sliding_window=512, max_position_embeddings=4096)(models / "cohere2")
    result = harness.check(models / "cohere2", max_tokens=12)
    assert result.stage == "model", result
    assert all("window of 512" in case.name for case in result.cases if case.verdict == "different"), result


def test_each_difference_between_two_checkpoints_is_reached(llama, broken):
    def drop_system_turns(folder):
        template = folder / "chat_template.jinja"
        dropping = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}"
        template.write_text(dropping + template.read_text())

    def add_end_token(folder):
        edits.set_config("generation_config.json", eos_token_id=[*Checkpoint("", folder).end_tokens, 7])(
            folder
        )

    changes = edits.in_turn(drop_system_turns, add_end_token, edits.set_config(max_position_embeddings=256))
    result = harness.check(llama, candidate_model=broken(llama, changes), max_tokens=6)
    stages = {case.name: case.stage for case in result.cases}
    assert result.verdict == "different", result
    assert stages["system message"] == stages["past the candidate's context of 256"] == "prompt"
    assert stages["output of end token 7"] == "sampling"


def test_a_verdict_does_not_follow_from_what_ran_before(models):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    limits = {"max_position_embeddings": 16384, "original_max_position_embeddings": 4096}
    write_text_model(model := models / "long-rope", "phi3", rope_scaling=rope, **limits)
    assert harness.check(model, prompts=["Hello", "x" * 4200], max_tokens=4).stage == "model"
    result = harness.check(model, max_tokens=4)
    assert result, result
