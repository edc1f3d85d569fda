"""A request that is written back as a row, read and planned is the same request. No engine runs."""

import json
from pathlib import Path

import pytest

from harness.cases.assets import SPEECH
from harness.cases.files.write import NoRow, as_row
from harness.checking.plan import make_plan
from harness.core.case import OWN_ANSWER
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Request
from harness.kinds.pooling.files import as_row as as_pooling_row
from tests.made_up_checkpoints import TEMPLATE, write_checkpoint

CASES = Path(__file__).parents[1] / "data" / "cases"
VISION = {"model_type": "some_vl", "vision_config": {}, "video_token_id": 7}
ASK = [{"role": "user", "content": "Hi"}]
PROMPTS = {"query": "query: "}


@pytest.fixture
def round_trip(tmp_path):
    def jobs(model, rows, **options):
        if rows:
            options["cases"] = tmp_path / "cases.jsonl"
            options["cases"].write_text("\n".join(map(json.dumps, rows)))
        return make_plan(Options(str(model), **options), tmp_path / "spool").jobs

    def round_trip(model, write=as_row, rows=(), task="auto", **options):
        """Checks each job that has a row, and gives how many have, and why the others have none."""
        written, reasons = [], set()
        for job in jobs(model, rows, task=task, **options):
            try:
                written.append((job, {**write(job), "name": f"row {job.index}"}))
            except NoRow as error:
                reasons.add(str(error).rpartition("case file: ")[2])
        again = jobs(model, [row for _, row in written], task=task)
        for job, row in written:
            own = [each.request for each in again if each.name.partition(",")[0] == row["name"]]
            assert job.request.generating(draw=0) in [request.generating(draw=0) for request in own], job.name
        return len(written), reasons

    return round_trip


@pytest.mark.parametrize(
    ("config", "template", "options"),
    [
        ({}, TEMPLATE + "{{ tools }}{% if enable_thinking %}!{% endif %}", {"suite": "full"}),
        ({}, TEMPLATE, {"suite": "quick", "temperature": 0.7, "seed": 3, "max_tokens": 9}),
        ({}, None, {"suite": "edge"}),
        (VISION, TEMPLATE + "{# video #}", {"suite": "edge"}),
        (VISION, None, {"suite": "quick"}),
    ],
    ids=["text", "sampled", "no template", "vision", "vision with no template"],
)
def test_the_built_in_suites(round_trip, tmp_path, config, template, options):
    model = write_checkpoint(tmp_path / "model", config, template or "")
    if not template:
        (model / "chat_template.jinja").unlink()
    count, reasons = round_trip(model, **options)
    assert count >= (6 if options["suite"] == "quick" else 15)
    assert reasons <= {
        "its prompt is padded to a length by the engine.",
        "its output is steered to certain tokens.",
        "it waits for an earlier answer of the candidate.",
        "its video is a set of frames, and not a video file.",
    }


def test_a_users_own_rows(round_trip, tmp_path):
    rows = [
        {"system": "S", "question": "2+2?", "options": ["3", "4"], "answer": "B", "stop": ["\n", "[x]"]},
        {"messages": [*ASK, {"role": "assistant", "content": ""}, {"role": "user", "content": ["A", "B"]}]},
        {"messages": ASK, "add_generation_prompt": False, "add_special_tokens": False, "min_tokens": 2},
        {"prompt": "Hi", "top_k": 3, "logit_bias": {"5": -1}, "response_format": {"type": "json_object"}},
        {"body": {"prompt": " <image> is a tag", "answer": "Yes", "skip_special_tokens": False}},
        {"prompt_token_ids": [4, 5], "stop_token_ids": [0], "answer": "A"},
        json.loads((CASES / "tools.jsonl").read_text()),
    ]
    assert round_trip(write_checkpoint(tmp_path / "model"), rows=rows) == (11, set())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": f"A {OWN_ANSWER} B"}, "earlier answer"),
        ({"prompt": "A", "adapter": None}, "adapter"),
        ({"prompt": "A", "answer": ""}, "empty answer"),
        ({"prompt": "A", "audio": [str(SPEECH)] * 2}, "several sounds"),
        ({"prompt": "A", "images": ["a.png"]}, "mark for each image"),
        ({"prompt_ids": [1], "drawn_by": {}}, "rollout"),
        ({"prompt": ""}, "is refused .*no prompt"),
    ],
)
def test_a_request_that_has_no_row_says_why(fields, reason):
    with pytest.raises(NoRow, match=reason):
        as_row(Job(0, "a", Request.of(**fields)))


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("BertModel", "auto"),
        ("BertModel", "score"),
        ("BertModel", "token-embed"),
        ("BertForSequenceClassification", "auto"),
        ("BertForTokenClassification", "auto"),
    ],
)
def test_the_pooling_suites(round_trip, tmp_path, architecture, task):
    config = {"model_type": "bert", "architectures": [architecture], "id2label": {"0": "a"}}
    model = write_checkpoint(tmp_path / "model", config)
    count, reasons = round_trip(model, as_pooling_row, task=task, suite="edge")
    assert (count >= 12, reasons) == (True, set())


def test_a_prefix_is_written_by_its_name(round_trip, tmp_path):
    model = write_checkpoint(tmp_path / "model", {"model_type": "bert", "architectures": ["BertModel"]})
    (model / "modules.json").write_text("[]")
    (model / "config_sentence_transformers.json").write_text(json.dumps({"prompts": PROMPTS}))
    rows = [{"text": "a", "prompt_name": "query"}, {"input": [5, 6], "dimensions": 8}, {"input": ""}]
    assert round_trip(model, lambda job: as_pooling_row(job, PROMPTS), rows) == (3, set())
    assert round_trip(model, as_pooling_row, rows) == (
        2,
        {"its prefix is none of the checkpoint's named prompts."},
    )
