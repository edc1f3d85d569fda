"""Each field of a request reaches both real engines, and a candidate that ignores it is caught."""

import json
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks import edits
from benchmarks.patches import wrap
from harness import IMAGE_ASSETS

CASES = Path(__file__).parents[1] / "data" / "cases"
ASK = [{"role": "user", "content": "Name three rivers."}]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High tide.", "parameters": {}}}]
EVERY_LETTER = list("etaoinsrhld0123456789")


def call(arguments):
    function = {"name": "tide", "arguments": arguments}
    called = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "type": "function", "function": function}],
    }
    return [*ASK, called, {"role": "tool", "tool_call_id": "c", "content": "14:05"}]


def thought(key):
    return [*ASK, {"role": "assistant", "content": "No.", key: "Hm."}, *ASK]


def write(folder, rows):
    path = folder / "cases.jsonl"
    path.write_text("\n".join(json.dumps({"id": name, **row}) for name, row in rows.items()))
    return path


def stages(result):
    return {case.name: case.stage for case in result.cases}


PROMPT_FIELDS = {
    "tools": {"messages": ASK, "tools": TOOLS},
    "arguments as text": {"messages": call('{"port": "Brest"}')},
    "arguments as an object": {"messages": call({"port": "Brest"})},
    "documents": {"messages": ASK, "documents": [{"title": "Tides", "text": "Twice a day."}]},
    "reasoning_content": {"messages": thought("reasoning_content")},
    "chat_template_kwargs": {"messages": ASK, "chat_template_kwargs": {"enable_thinking": False}},
    "chat_template": {"messages": ASK, "chat_template": "Q: {{ messages[0].content }} A:"},
    "continue_final_message": {
        "messages": [*ASK, {"role": "assistant", "content": "1. The"}],
        "continue_final_message": True,
    },
    "add_generation_prompt": {"messages": ASK, "add_generation_prompt": False},
    "add_special_tokens": {"messages": ASK, "add_special_tokens": True},
    "raw add_special_tokens": {"body": {"prompt": "Rivers:", "add_special_tokens": False}},
}


def only_role_and_content(original, llm, conversations, **_options):
    plain = [[{"role": m["role"], "content": m["content"]} for m in messages] for messages in conversations]
    return original(llm, plain)


def test_each_field_that_makes_the_prompt(llama, tmp_path):
    cases = write(tmp_path, {**PROMPT_FIELDS, "plain": {"messages": ASK}})
    with harness.VllmRunner(llama) as engine:
        healthy = harness.check(llama, candidate=engine, cases=cases, max_tokens=6)
        assert healthy, healthy
        engine.apply_model(wrap("vllm:LLM._preprocess_chat", only_role_and_content))
        engine.apply_model(wrap("vllm:LLM._preprocess_cmpl", lambda f, llm, prompts, **_: f(llm, prompts)))
        deaf = harness.check(llama, candidate=engine, cases=cases, max_tokens=6)
    assert stages(deaf) == {**dict.fromkeys(PROMPT_FIELDS, "prompt"), "plain": None}


def ignoring(by_budget):
    """A vLLM that loses one field of each request. The request's max_tokens says which."""

    def around(original, **given):
        name, value = by_budget.get(given["max_tokens"], ("n", 1))
        return original(**{**given, name: value})

    return wrap("vllm.SamplingParams", around)


@pytest.mark.extended
def test_each_field_that_chooses_tokens_or_ends_the_output(llama, tmp_path):
    [plain] = harness.check(llama, cases=write(tmp_path, {"plain": {"messages": ASK}})).cases
    end = json.loads(Path(llama, "config.json").read_text())["eos_token_id"]
    at_once = {"logit_bias": {end: 100}}
    # What each row sets, and the value that a vLLM which ignores it has instead.
    fields = {
        "repetition_penalty": (5, 1.0, {}),
        "presence_penalty": (-2, 0.0, {}),
        "frequency_penalty": (-2, 0.0, {}),
        "logit_bias": ({"50": 100}, None, {}),
        "allowed_token_ids": ([50, 51], None, {}),
        "min_tokens": (5, 0, at_once),
        "stop_token_ids": ([plain.token_ids[3]], [], {}),
        "top_k": (1, 0, {"temperature": 2}),
        "top_p": (0.1, 1.0, {"temperature": 2}),
        "min_p": (0.9, 0.0, {"temperature": 2}),
        "ignore_eos": (True, False, at_once),
        "include_stop_str_in_output": (True, False, {"stop": EVERY_LETTER}),
        "skip_special_tokens": (False, True, {"allowed_token_ids": [1]}),
    }
    rows = {
        name: {"messages": ASK, name: value, "max_tokens": 100 + at, **beside}
        for at, (name, (value, _, beside)) in enumerate(fields.items())
    }
    cases = write(tmp_path, rows)
    with harness.VllmRunner(llama) as engine:
        healthy = harness.check(llama, candidate=engine, cases=cases)
        assert healthy, healthy
        assert healthy.stages["sampling"].checked == len(fields)
        engine.apply_model(ignoring({100 + at: (name, fields[name][1]) for at, name in enumerate(fields)}))
        deaf = harness.check(llama, candidate=engine, cases=cases)
    of_text = ("include_stop_str_in_output", "skip_special_tokens")
    assert stages(deaf) == {name: "text" if name in of_text else "sampling" for name in fields}


def test_constraints_go_to_vllm_and_the_logprobs_are_still_compared(llama, broken, tmp_path):
    [plain] = harness.check(llama, cases=write(tmp_path, {"plain": {"messages": ASK}})).cases
    letter = next(
        character for character in plain.candidate_text if character.isascii() and character.isalnum()
    )
    schema = {"name": "n", "schema": {"type": "array", "items": {"type": "integer"}}}
    rows = {
        "object": {"messages": ASK, "response_format": {"type": "json_object"}},
        "schema": {"messages": ASK, "response_format": {"type": "json_schema", "json_schema": schema}},
        "regex": {"messages": ASK, "structured_outputs": {"regex": "[a-f]{9}"}, "temperature": 1},
        "words": {"messages": ASK, "bad_words": [letter]},
    }
    cases = write(tmp_path, rows)
    result = harness.check(llama, cases=cases)
    assert result, result
    texts = [case.candidate_text for case in result.cases]
    assert texts[0][0] + texts[1][0] == "{["
    assert set(texts[2]) <= set("abcdef")
    assert texts[3] != plain.candidate_text
    assert "The choice of tokens was not checked in 4" in " ".join(result.notes)
    changed = broken(llama, edits.scale_weight("model.layers.1.mlp.down_proj.weight", 1.05))
    assert set(stages(harness.check(changed, candidate_model=llama, cases=cases)).values()) == {"model"}


@pytest.mark.extended
def test_processor_arguments_of_one_request(find_model, tmp_path):
    model = find_model("tiny qwen2-vl")
    IMAGE_ASSETS[0].pil_image.resize((300, 200)).save(tmp_path / "a.png")
    small = {"size": {"shortest_edge": 3136, "longest_edge": 6272}}
    cases = write(
        tmp_path, {"small": {"image": "a.png", "mm_processor_kwargs": small}, "plain": {"image": "a.png"}}
    )
    with harness.VllmRunner(model) as engine:
        healthy = harness.check(model, candidate=engine, cases=cases)
        assert healthy, healthy
        raw = harness.check(model, candidate=engine, images=tmp_path / "a.png", raw_prompts=True)
        assert raw, raw
        engine.apply_model(wrap("vllm:LLM._preprocess_chat", only_role_and_content))
        assert stages(harness.check(model, candidate=engine, cases=cases)) == {
            "small": "prompt",
            "plain": None,
        }


@pytest.mark.parametrize(
    ("name", "count"),
    [("completions", 3), ("dropped-fields", 5), ("multiple-choice", 2), ("tools", 1), ("two-turns", 2)],
)
def test_files_of_real_requests_pass(llama, name, count):
    result = harness.check(llama, cases=CASES / f"{name}.jsonl")
    assert result, result
    assert len(result.cases) == count


def test_a_request_is_not_tidied(llama, tmp_path):
    result = harness.check(llama, cases=CASES / "developer-turn.jsonl")
    assert (result.stage, "developer turn" in str(result)) == ("prompt", True)
    rows = {
        "parts": {
            "messages": [{"role": "user", "content": ["One.", "Two."]}],
            "chat_template": "{{ messages[0]['content'] + ':' }}",
        },
        "parts, which the template takes": {"messages": [{"role": "user", "content": ["One.", "Two."]}]},
        "reasoning": {"messages": thought("reasoning")},
    }
    result = harness.check(llama, cases=write(tmp_path, rows))
    assert list(stages(result).values()) == ["prompt", None, "prompt"]
    assert "text parts in a row" in str(result)


def test_the_flags_for_templates_reach_both_sides(llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    options = {"prompts": "Ada", "max_tokens": 8}
    templated = harness.check(
        llama, chat_template=tmp_path / "t.jinja", template_args={"greeting": "Hi"}, **options
    )
    raw = harness.check(
        llama,
        cases=write(tmp_path, {"raw": {"prompt": "Hi Ada", "add_special_tokens": False}}),
        raw_prompts=True,
        max_tokens=8,
    )
    assert templated, templated
    assert raw, raw
    assert (
        templated.cases[0].token_ids
        == raw.cases[0].token_ids
        != harness.check(llama, **options).cases[0].token_ids
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
def test_the_candidates_answer_is_the_next_turns_history(llama, sampling):
    first, second = harness.check(llama, cases=CASES / "two-turns.jsonl", **sampling).cases
    assert f"assistant: {first.candidate_text}\nuser: Now do it" in second.prompt
    [alone] = harness.check(llama, cases=CASES / "two-turns.jsonl", only=second.name, **sampling).cases
    assert (alone.prompt, alone.verdict) == (second.prompt, "equivalent")


@pytest.mark.extended
def test_such_requests_are_recorded_and_replayed(llama, tmp_path):
    cases, out = tmp_path / "all.jsonl", tmp_path / "out.parity"
    names = ("completions", "dropped-fields", "tools", "two-turns")
    cases.write_text("".join((CASES / f"{name}.jsonl").read_text() for name in names))
    code, output = run("record", llama, "--cases", cases, "--out", out)
    assert code == 0, output
    for sides in ({"reference": out}, {"reference": out, "cases": cases}, {"candidate": out}):
        result = harness.check(llama, **sides)
        assert result, result
        assert len(result.cases) == 11


@pytest.mark.extended
def test_stop_strings_that_overlap_pass_on_a_real_model(find_model):
    result = harness.check(find_model("SmolLM2"), cases=CASES / "overlapping-stops.jsonl")
    assert result, result
    assert result.cases[0].candidate_text == "The cap"


@pytest.mark.extended
def test_made_up_rollouts_differ(llama):
    assert run("check", llama, "--rollouts", CASES / "rollouts.jsonl")[0] == 1
