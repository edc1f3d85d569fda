"""A limited context and a long prompt's logits, on real engines."""

import json
import os
from pathlib import Path

import pytest

import harness
from benchmarks import edits
from harness.core.options import Options
from harness.core.request import MOST_LOGITS
from harness.engines.bundle import read_bundle
from harness.kinds.generate.prompts import LONGEST_TEXT
from harness.running.record import record
from harness.tiny.shared.text import write_text_model

SECRET = "not-a-real\\secret-9d41"


def long_after_a_system_turn(folder):
    """Only the engines can tell that this is long, since a template may drop a system turn."""
    (folder / "a.jsonl").write_text(json.dumps({"system": "qz7 " * 40, "prompt": "Hi", "name": "long"}))
    return {"cases": folder / "a.jsonl", "max_tokens": 8}


def test_a_limit_of_the_users_is_no_difference(llama, tmp_path):
    options = {**long_after_a_system_turn(tmp_path), "engine_args": {"max_model_len": 40}}
    result = harness.check(llama, **options)
    assert (result.verdict, result.findings) == ("error", [])
    assert "limited to 40 tokens" in result.errors[0]
    with pytest.raises(harness.EngineError, match="Raise --engine-arg max_model_len"):
        record(Options(llama, **options), tmp_path / "a.parity")


def test_a_candidate_whose_own_context_is_smaller_is_different(llama, broken, tmp_path):
    shorter = broken(llama, edits.set_config(max_position_embeddings=64))
    result = harness.check(llama, candidate_model=shorter, **long_after_a_system_turn(tmp_path))
    assert (result.verdict, result.stage) == ("different", "prompt"), result


def test_a_limit_on_a_pooling_model_is_no_difference(find_model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input": "qz7 " * 20, "truncate_prompt_tokens": -1}))
    model = find_model("tiny bert, task embed")
    result = harness.check(model, cases=tmp_path / "a.jsonl", engine_args={"max_model_len": 40})
    assert (result.verdict, result.findings) == ("error", [])
    assert "limited to 40 tokens" in result.errors[0]


@pytest.mark.engine
@pytest.mark.parametrize("splits", [True, False])
def test_an_answer_after_a_long_prompt_takes_few_logits_at_a_time(tmp_path, splits):
    def watch_logits(model):
        def seen(_module, _inputs, logits):
            model.most_logits = max(getattr(model, "most_logits", 0), logits.numel())

        model.logits_processor.register_forward_hook(seen)

    write_text_model(folder := tmp_path / "wide", "llama", vocab_size=1 << 17)
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "qz7 " * 200, "answer": "Forty-two, I think."}))
    with harness.VllmRunner(str(folder), enforce_eager=True, enable_chunked_prefill=splits) as runner:
        runner.apply_model(watch_logits)
        result = harness.check(folder, candidate=runner, cases=tmp_path / "a.jsonl", max_tokens=8)
        [most] = runner.apply_model(lambda model: model.most_logits)
    # The prompt's own tokens are compared too, in a text that is cut short.
    assert most <= (MOST_LOGITS if splits else LONGEST_TEXT << 17)
    assert result, result
    assert result.prompt_figures.positions


def test_a_recording_with_secrets_is_replayed_and_says_what_it_is(llama, tmp_path):
    path, few = tmp_path / "a.parity", {"prompts": ["Hello"], "max_tokens": 16}
    arguments = {"additional_config": {"password": SECRET, "url": f"s3://a/b?api_key={SECRET}"}}
    told = record(Options(llama, engine_args=arguments, template_args={"api_key": SECRET}, **few), path)
    assert "not compared with Transformers" in told[1]
    result = harness.check(llama, candidate=path)
    assert result, result
    logs = [log.read_text() for log in Path(os.environ["VLLM_PARITY_CACHE"], "logs").iterdir()]
    assert "secret-9d41" not in "".join([json.dumps([result.to_json(), read_bundle(path, None)]), *logs])
