"""A recording keeps no secret of its requests. The traces here are made up."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness import InputError, Setup, Trace
from harness.checking.history import with_histories
from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.core.result import CaseResult, Finding, Result
from harness.engines.bundle import read_bundle
from harness.engines.recording.engine import Recording
from harness.engines.recording.secrets import refuse_printed
from harness.report.secrets import hide_in_result
from harness.tiny.shared.text import write_text_model

SECRET = "not-a-real-secret-9d41"
GIVEN = {"prompts": ["Hello"], "template_args": {"api_key": SECRET}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_text_model(folder := tmp_path_factory.mktemp("recorded"), "llama")
    return str(folder)


def recorded(model, folder, **options):
    jobs = list(make_plan(Options(model, **options), folder).jobs)
    Recording(Setup("vllm", dtype="float32", model=model), jobs, [Trace()] * len(jobs), None).write(
        folder / "a"
    )
    assert SECRET not in json.dumps(read_bundle(folder / "a", None))
    return folder / "a"


def test_one_that_no_template_reads_is_not_needed_again(model, tmp_path):
    path = recorded(model, tmp_path, **GIVEN)
    for options in ({}, GIVEN):
        assert len(make_plan(Options(model, reference=path, **options), tmp_path).jobs) == 1


def test_one_that_the_template_reads_is_asked_for(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}{% if api_key %}!{% endif %}")
    options = {**GIVEN, "chat_template": tmp_path / "t.jinja"}
    path = recorded(model, tmp_path, **options)
    with pytest.raises(InputError, match="--template-arg api_key=VALUE"):
        make_plan(Options(model, reference=path), tmp_path)
    [job] = make_plan(Options(model, reference=path, **options), tmp_path).jobs
    assert job.request.chat["chat_template_kwargs"] == {"api_key": SECRET}


def test_those_of_a_case_file_are_hidden_and_its_schemas_are_kept(model, tmp_path):
    tool = {"name": "log_in", "parameters": {"properties": {"password": {"type": "string"}}}}
    row = {"prompt": "Hi", "tools": [{"type": "function", "function": tool}], "vllm_xargs": {"auth": SECRET}}
    row |= {"chat_template_kwargs": {"url": f"https://example.invalid/?api_key={SECRET}"}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    [job] = Recording.read(recorded(model, tmp_path, cases=tmp_path / "a.jsonl"), tmp_path).jobs
    assert job.request.chat["tools"] == row["tools"]


def test_a_prompt_that_holds_one_is_not_recorded(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}{{ api_key }}")
    plan = make_plan(Options(model, chat_template=tmp_path / "t.jinja", **GIVEN), tmp_path)
    checkpoint = plan.candidate.checkpoint
    with pytest.raises(InputError, match="Give a stand-in"):
        refuse_printed(checkpoint, [(plan.jobs[0], Trace(checkpoint.tokenizer.encode(f"Hi {SECRET}").ids))])


def test_a_result_quotes_none():
    finding = Finding(message=f"before {SECRET[-12:]}", excerpts={"vllm": (SECRET[5:], "a", "b")})
    case = CaseResult(verdict="error", error=f"HTTP 400: {SECRET!r}")
    result = Result(
        findings=[finding], cases=[case], candidate=Setup(settings={"a": [SECRET]}), errors=[SECRET]
    )
    hide_in_result(result, Options("m", **GIVEN))
    assert (SECRET[-8:] in json.dumps(result.to_json()), finding.message) == (False, "before [hidden]")


def test_a_recorded_history_is_followed_with_the_secret_given_again(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"turns": ["Why?", "How?"]}))
    options = Options(model, cases=tmp_path / "a.jsonl", template_args={"api_key": SECRET})
    engine = SimpleNamespace(generate=lambda _, jobs, _later: (None, [Trace(text="Because.")] * len(jobs)))
    jobs = list(with_histories(engine, make_plan(options, tmp_path)).jobs)
    Recording(Setup("vllm", dtype="float32"), jobs, [Trace()] * 2, None).write(tmp_path / "a")
    assert list(make_plan(replace(options, reference=tmp_path / "a"), tmp_path).jobs) == jobs
