"""Each turn of a conversation is a case, and planning them takes no long time."""

import json
import time
from types import SimpleNamespace

import pytest

from harness import InputError, Trace
from harness.cases.files.rows import MOST_ANSWERS, MOST_TURNS
from harness.checking.history import with_histories
from harness.checking.plan import make_plan
from harness.core.options import Options


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100}))
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")

    def plan(row, **options):
        (tmp_path / "cases.jsonl").write_text(json.dumps(row))
        return make_plan(Options(str(tmp_path), cases=tmp_path / "cases.jsonl", **options), tmp_path)

    return plan


def turns(count):
    return {"turns": [f"Question {number}" for number in range(count)]}


def answered(count):
    return {"messages": [{"role": role, "content": "Hello"} for role in ("user", "assistant")] * count}


@pytest.mark.parametrize(("row", "most"), [(turns, MOST_TURNS), (answered, MOST_ANSWERS)])
def test_too_many_are_refused_at_once(plan, row, most):
    with pytest.raises(InputError, match=f"3,000.*Split it into rows of at most {most}"):
        plan(row(3000))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
def test_each_earlier_answer_is_asked_for_once(plan, sampling):
    asked = []

    def generate(_, jobs, _later):
        asked.extend(jobs)
        return None, [Trace(text=f"Answer {len(job.request.messages) // 2}") for job in jobs]

    began = time.process_time()
    jobs = with_histories(SimpleNamespace(generate=generate), plan(turns(40), **sampling)).jobs
    assert time.process_time() - began < 10
    said = [f"{kind} {number}" for number in range(40) for kind in ("Question", "Answer")][:-1]
    assert [message["content"][0]["text"] for message in jobs[-1].request.messages] == said
    assert [line.partition(": ")[2] for line in jobs[-1].prompt.splitlines()] == said
    assert [job.request for job in asked] == [job.request for job in jobs[:-1]]
