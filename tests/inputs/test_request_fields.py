"""From a row of a request file to the requests that both engines get. No engine runs."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest
from PIL import Image

from harness.cases.files.fields import FORM, parse_rows
from harness.cases.files.settings import REFUSED
from harness.cases.templates import template_options
from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.options import Options

CASES = Path(__file__).parents[1] / "data" / "cases"
ASK = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}!{% endif %}"
HARMLESS = """model user stream stream_options stream_interval logprobs top_logprobs prompt_logprobs
echo priority logprob_token_ids include_reasoning parallel_tool_calls request_id session_id cache_salt
mm_payload
routed_experts_prompt_start length_penalty truncation_side"""
"""The last two act only beside a field that is refused."""


@pytest.fixture
def plan(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    config = {"model_type": "llava", "vision_config": {}, "text_config": {"vocab_size": 100}}
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").write_bytes(b"0" * 64)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    for width, name in enumerate("abc", 2):
        Image.new("RGB", (width, 2)).save(tmp_path / f"{name}.png")

    def plan(*rows, text=None, name="cases.jsonl", **options):
        if rows or text:
            (tmp_path / name).write_text(text or "\n".join(map(json.dumps, rows)))
            options["cases"] = tmp_path / name
        return make_plan(Options(str(model), **options), tmp_path)

    return plan


def requests(plan):
    return [job.request for job in plan.jobs]


@pytest.mark.parametrize(
    ("given", "sampling"),
    [
        ({"temperature": 0, "top_p": 0.5, "seed": 3, "repetition_penalty": 1, "n": 1, "best_of": 1}, {}),
        ({"top_p": 0.5}, {"temperature": 1.0, "top_p": 0.5}),
        ({"seed": 0, "top_k": -1}, {"temperature": 1.0, "seed": 0}),
        ({"Temperature": "0.7", "extra_body": {"min_p": 0.1}}, {"temperature": 0.7, "min_p": 0.1}),
        (
            {"logit_bias": '{"5": -100}', "ignore_eos": "TRUE"},
            {"logit_bias": {"5": -100}, "ignore_eos": True},
        ),
        ({"response_format": {"type": "text"}, "use_beam_search": False}, {}),
        ({"response_format": {"type": "json_object"}}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_sampling_fields(plan, given, sampling):
    assert requests(plan({"prompt": "Hi", **given}))[0].sampling == sampling


def test_a_rows_value_wins_over_a_flag_and_each_case_has_its_own_seed(plan):
    rows = [
        {"prompt": "A"},
        {"prompt": "A"},
        {"prompt": "B", "temperature": 0},
        {"prompt": "C", "seed": 5, "n": 2},
    ]
    made = requests(plan(*rows, temperature=0.7, seed=10))
    assert [request.sampling.get("seed") for request in made] == [10, 11, None, 5, 6]
    assert [request.samples for request in made] == [True, True, False, True, True]
    assert len({request.key() for request in requests(plan(*rows[:2], temperature=0.7))}) == 2
    assert "--temperature was set aside" in " ".join(plan(rows[2], temperature=0.7).notes)


def test_raw_prompts(plan):
    made = requests(plan(cases=CASES / "completions.jsonl"))
    assert [(r.messages, r.prompt or r.prompt_ids) for r in made] == [
        (None, "def area(r):\n    return"),
        (None, "A"),
        (None, [0, 17, 99]),
    ]
    made = requests(
        plan(
            {"body": {"prompt": ["<image> is a tag", " "]}},
            {"prompt_token_ids": [4]},
            {"body": {"prompt": [[1], [2]]}},
        )
    )
    assert [r.prompt or r.prompt_ids for r in made] == ["<image> is a tag", " ", [4], [1], [2]]
    assert requests(plan(prompts="An <image> tag", raw_prompts=True))[0].prompt == "An <image> tag"


@pytest.mark.parametrize(
    "choices",
    [
        {"options": ["21", 23]},
        {"choices": "['21', '23']"},
        {"options": ["A. 21", "B. 23"]},
        {"options": "A. 21\nB. 23"},
        {"A": "21", "B": "23", "C": ""},
        {"choices": {"label": ["A", "B"], "text": ["21", "23"]}},
    ],
)
def test_the_choices_of_a_question_are_in_its_prompt(plan, choices):
    scored, generated = plan({"question": "Prime?", "answer": "B", **choices}).jobs
    assert (scored.request.scoring.answer, generated.request.scoring.answer, generated.prompt) == (
        "B",
        None,
        "Prime?\nA. 21\nB. 23",
    )


def test_what_a_dataset_keeps_beside_a_conversation_is_set_aside(plan, tmp_path):
    row = {"messages": [{**ASK[0], "weight": 1}], "options": ["a"], "turns": 1}
    (tmp_path / "model" / "chat_template.jinja").unlink()
    assert [note.rpartition(": ")[2] for note in plan(row).notes[:2]] == ["options, turns.", "weight."]


def test_numbered_marks_place_the_images(plan):
    row = {"question": "Is <image 3> like <image 1>?", "options": ["<image 3>", "No"]}
    [job] = plan({**row, "image_1": "a.png", "image_2": None, "image_3": "c.png", "image_4": "b.png"}).jobs
    assert (job.prompt, job.images) == ("<image>Is <image> like <image>?\nA. <image>\nB. No", [*"bcac"])


def test_a_turn_that_is_continued_or_calls_a_tool_is_no_answer(plan):
    begun = {"messages": [*ASK, {"role": "assistant", "content": "1."}], "continue_final_message": True}
    calls = json.loads((CASES / "tools.jsonl").read_text())["messages"][:2]
    continued, called = requests(plan(begun, {"messages": calls}))
    assert continued.chat == {"continue_final_message": True, "add_generation_prompt": False}
    assert (len(continued.messages), called.messages[1]["tool_calls"]) == (2, calls[1]["tool_calls"])


def test_what_is_set_aside_is_listed_once(plan):
    row = {
        "model": "m",
        "messages": ASK,
        "stream": True,
        "top_logprobs": 2,
        "return_token_ids": True,
        "_own": 1,
    }
    notes = plan(
        row, {**row, "category": "x", "documents": [{"text": "a"}]}, template_args={"enable_thinkng": True}
    ).notes
    assert notes[0].endswith("neither side: model, stream, top_logprobs, return_token_ids, category.")
    assert "does not read documents, enable_thinkng" in notes[1]


def test_every_field_of_vllms_requests_is_applied_or_refused_or_only_shapes_the_response():
    """Read from the installed vLLM's source, so a field that it adds is noticed."""
    root = Path(importlib.util.find_spec("vllm").origin).parent / "entrypoints" / "openai"
    names = set()
    for folder, name in (("chat_completion", "ChatCompletionRequest"), ("completion", "CompletionRequest")):
        tree = ast.parse((root / folder / "protocol.py").read_text())
        [request] = [node for node in tree.body if getattr(node, "name", "") == name]
        names |= {node.target.id for node in request.body if isinstance(node, ast.AnnAssign)}
    others = {
        name
        for name in names
        if not (FORM.field_of(name) or name in REFUSED or name.startswith(("_", "return_")))
    }
    assert others <= set(HARMLESS.split())
    assert parse_rows({"prompt": "Hi", **dict.fromkeys(others, 2)})[0].set_aside


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "temprature": 1}, "Did you mean 'temperature'"),
        ({"prompt": "Hi", "top_p": 0}, "top_p is 0"),
        ({"prompt": "Hi", "guided_json": {"a": 1}}, "'structured_outputs'"),
        ({"prompt": "Hi", "use_beam_search": True}, "Beam search"),
        ({"messages": ASK, "history": [["a", "b"]]}, "as 'messages'"),
        ({"prompt": "Hi", "options": {"temperature": 1}}, "list of up to 26"),
        ({"prompt": "Hi", "logit_bias": {"100": 1}}, "token id 100"),
        ({"prompt": "Hi", "min_tokens": 9, "max_tokens": 8}, "min_tokens 9"),
        ({"prompt": "Hi", "response_format": {"type": "yaml"}}, "'response_format' needs"),
        ({"prompt": "<image 2>", "image": "a.png"}, "no such image"),
        ({"prompt_token_ids": [1], "image": "a.png"}, "as text"),
        ({"url": "/v1/embeddings", "body": {"input": "Hi"}}, "route"),
        ({"body": {"prompt": "Hi", "tools": [{"a": 1}]}}, "no chat template"),
        ({"category": "x", "query": "What is a tide?"}, "If 'query' is"),
        ({"messages": ASK, "continue_final_message": True, "add_generation_prompt": True}, "both true"),
        ({"messages": ASK, "tools": [{"a": 1}], "tool_choice": "required"}, "server's URL"),
        ({"messages": [*ASK, {"role": "assistant", "tool_calls": ["f"]}]}, "'tool_calls' must be"),
        (json.loads((CASES / "rollouts.jsonl").read_text()), "as --rollouts"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_its_remedy(plan, row, message):
    with pytest.raises(InputError, match=message):
        plan(row)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "--temperature"),
        ({"top_p": 1.5}, "--top-p"),
        ({"seed": 1.5}, "whole number"),
        ({"chat_template": "gone.jinja"}, "cannot be read"),
        ({"chat_template": CASES / "two-turns.jsonl"}, "not a chat template"),
        ({"raw_prompts": True, "template_args": {"a": 1}}, "uses no chat template"),
        ({"raw_prompts": True, "cases": CASES / "tools.jsonl"}, "no chat template"),
        ({"temperature": 1, "engine_args": {"logprobs_mode": "raw_logits"}}, "no logprobs"),
        ({"candidate": "hf", "cases": CASES / "dropped-fields.jsonl"}, "only vLLM"),
    ],
)
def test_bad_options_are_refused(plan, options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    "text",
    ["query,kind\nA cat?,chat\nA dog?,text\nA bird?,chat", "One?\nTwo?\nThree?\ntext\nFour?"],
)
def test_a_row_of_data_is_not_taken_for_the_header(plan, text):
    with pytest.raises(InputError, match="No header row"):
        plan(text=text, name="a.csv")


def test_the_first_header_stands_and_titles_are_told(plan):
    made = plan(text="My cases\nprompt,kind\nA cat?,chat\nquestion,answer\nA dog?,chat", name="a.csv")
    assert [job.prompt for job in made.jobs] == ["A cat?", "question", "A dog?"]
    assert "'My cases'" in made.notes[0]


def test_the_edge_suite_has_what_the_template_reads(plan, tmp_path):
    (tmp_path / "t.jinja").write_text(
        TEMPLATE + "{{ tools }}{{ persona }}{% if 'a' in controls %}{% endif %}"
    )
    extra = [job.name for job in plan(suite="edge", chat_template=tmp_path / "t.jinja").jobs if job.is_added]
    options = ["enable_thinking true", "enable_thinking false", "persona"]
    assert extra == [
        "raw prompt",
        "one-token prompt",
        "continued turn",
        "tools on offer",
        "a tool call and its result",
        *(f"template option {name}" for name in options),
    ]


def test_a_templates_own_variables_are_no_options():
    text = "{% if a %}{% set own = 1 %}{% endif %}{{ own }}"
    text += "{% if b is undefined %}{% set b = 1 %}{% endif %}{{ b }}"
    assert list(template_options(text + "{% generation %}{{ eos_token }}{% endgeneration %}")) == [
        ("a", True),
        ("a", False),
        ("b", "Brest"),
    ]
