"""Public datasets, the Responses route, gateway logs and tables, from the file to its cases."""

import json
from pathlib import Path

import pytest

from harness.cases.files.case_files import read_cases
from harness.core.case import OWN_ANSWER
from harness.core.errors import InputError
from harness.kinds.pooling.files import read_pooling_cases
from harness.kinds.rollouts.files import read_rollouts

CASES = Path(__file__).parents[1] / "data" / "cases"
ASK = [{"role": "user", "content": "Hi"}]


def said(case):
    return [f"{turn.role}: {turn.text}" for turn in case.turns]


@pytest.fixture
def told():
    return []


@pytest.fixture
def read(tmp_path, told):
    def read(given, name="a.jsonl", reader=read_cases):
        (tmp_path / name).write_text(given if isinstance(given, str) else json.dumps(given))
        return reader(tmp_path / name, told.append)

    return read


def test_alpaca(read, told):
    assert list(map(said, read_cases(CASES / "alpaca.json", pytest.fail))) == [
        ["user: Put these ferry times in order.\n14:05, 06:40, 21:15", "assistant: 06:40, 14:05, 21:15"],
        ["user: Name a knot that does not slip.", "assistant: The bowline."],
    ]
    row = {
        "instruction": "Q",
        "output": 4,
        "system": "S",
        "history": [["a", "b"], ["c", "d"]],
        "text": "# Q 4",
    }
    assert [turn.text for turn in read(row)[0].turns] == ["S", "a", "b", "c", "d", "Q", "4"]
    assert told[0].endswith(": text.")
    table = read("Instruction,Input,Output\nQ,,A\n,I,A", "a.csv")
    assert [said(case)[0] for case in table] == ["user: Q", "user: I"]


def test_sharegpt_calls_and_results(read):
    [case] = read_cases(CASES / "sharegpt-tools.json", pytest.fail)
    function = {"name": "tide_table", "arguments": '{"port": "Kirkwall"}'}
    assert [(turn.role, turn.fields) for turn in case.turns[1:3]] == [
        ("assistant", {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}),
        ("tool", {"tool_call_id": "call00001"}),
    ]
    assert case.settings["chat"]["tools"][0]["function"]["name"] == "tide_table"
    turns = [("tool_call", '[{"name": "f"}, {"name": "g"}]'), ("tool_call", '{"name": "h"}')]
    turns += [("tool_response", "1"), ("tool", "2")]
    [case] = read({"messages": [*ASK, *({"role": role, "content": text} for role, text in turns)]})
    assert [call["function"]["name"] for call in case.turns[1].fields["tool_calls"]] == ["f", "g", "h"]
    assert [turn.fields["tool_call_id"] for turn in case.turns[2:]] == ["call00001", "call00002"]


def test_bfcl(read, told):
    [case] = read_cases(CASES / "nested-question.json", told.append)
    assert (case.name, said(case)) == ("tides_0", ["user: When is high water at Kirkwall?"])
    assert case.settings["chat"]["tools"][0]["function"]["parameters"]["type"] == "object"
    assert "JSON Schema" in told[0]
    properties = {"type": {"type": "tuple", "items": {"type": "float"}, "default": {"type": "dict"}}}
    question = [[{"role": "system", "content": "S"}, *ASK], [{"role": "user", "content": "More"}]]
    function = {"name": "f", "parameters": {"properties": properties}}
    first, second = read({"id": "x", "question": question, "function": function})
    assert (first.name, said(first)) == ("x, turn 1", ["system: S", "user: Hi"])
    assert said(second)[2:] == [f"assistant: {OWN_ANSWER}", "user: More"]
    assert second.settings["chat"]["tools"][0]["function"]["parameters"]["properties"] == {
        "type": {"type": "array", "items": {"type": "number"}, "default": {"type": "dict"}}
    }


def test_responses(read, told):
    cases = read_cases(CASES / "responses-batch.jsonl", told.append)
    assert [(said(case), case.max_tokens, case.raw) for case in cases] == [
        (["system: Be brief.", "user: Why does bread rise?"], 20, False),
        (["user: And why does it fall?"], None, False),
    ]
    items = [
        {"type": "message", **ASK[0]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "7"},
        {"role": "assistant", "content": "It is", "status": "incomplete"},
    ]
    text = {"format": {"type": "json_schema", "name": "n", "schema": {}}, "verbosity": "low"}
    tools = [{"type": "function", "name": "f"}]
    [case] = read({"input": items, "tools": tools, "reasoning": {"effort": "low"}, "text": text})
    assert said(case) == ["user: Hi", "assistant: Wait", "tool: 7", "assistant: It is"]
    assert [list(turn.fields) for turn in case.turns] == [
        [],
        ["reasoning", "tool_calls"],
        ["tool_call_id"],
        [],
    ]
    assert case.settings["chat"] == {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "reasoning_effort": "low",
        "continue_final_message": True,
    }
    assert case.settings["sampling"]["response_format"]["json_schema"] == {"name": "n", "schema": {}}
    assert told[-1].endswith(": text.verbosity.")


@pytest.mark.parametrize(
    "row",
    [
        {
            "request": {"messages": ASK},
            "response": "See a.png",
            "text": "Served",
            "stop": "done",
            "seed": "none",
        },
        {"request_body": json.dumps({"messages": ASK}), "path": "/v1/chat/completions"},
        {"request": {"url": "https://a.example/v1/responses?key=k", "body": {"input": "Hi"}}},
        {"body": json.dumps({"messages": ASK})},
        {"input": {"messages": ASK}, "output": "Hello"},
        {"prompt": ASK},
        ASK,
    ],
)
def test_a_request_is_found_in_its_record(read, row):
    [case] = read(row)
    assert (said(case), case.raw, case.stop, case.settings) == (["user: Hi"], False, (), {})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "Q", "prompt": "P"}, "both 'instruction' and 'prompt'"),
        ({"model": "m", "input": "Hi"}, "/v1/responses"),
        ({"prompt": "Hi", "instructions": "Be brief."}, "as 'system'"),
        ({"input": "Hi", "previous_response_id": "r"}, "only its server had stored"),
        ({"input": [{"type": "item_reference"}]}, "'item_reference' is not compared"),
        ({"input": ASK, "tools": [{"type": "web_search"}]}, "Only tools of the type 'function'"),
        ({"question": [ASK, []]}, "has no messages"),
        ({"conversations": [*ASK, {"from": "function_call", "value": "f()"}]}, "holds no call"),
        ({"path": "/v1/embeddings", "request": {"input": "Hi"}}, "route '/v1/embeddings'"),
    ],
)
def test_what_would_be_lost_is_refused(read, row, message):
    with pytest.raises(InputError, match=message):
        read(row)


@pytest.mark.parametrize(
    "text",
    [
        (CASES / "table.txt").read_text(),
        "kind;Question\nplaces;Name three rivers.\nscience;Why is the sky blue?",
        "| no | prompt |\n| --- | :-- |\n| 1 | Name three rivers. |\n| 2 | Why is the sky blue? |",
        "prompt\nName three rivers.\nWhy is the sky blue?",
    ],
)
def test_a_table_in_a_text_file(read, told, text):
    assert [case.turns[0].text for case in read(text, "a.txt")] == [
        "Name three rivers.",
        "Why is the sky blue?",
    ]
    assert told


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,kind\nA cat?,chat", "looks like a table"),
        ("A cat?\tchat\nA dog?\tchat", "looks like a table"),
        ("id,prompt,category\n", "holds no cases"),
        ("1,A cat?\n2,A dog?", "looks like a table"),
        ('Started\n{"prompt": "A"}\n{"prompt": "B"}', "line 1: Invalid JSON"),
        ('2026-12-01 10:00 INFO {"prompt": "A"}', "line 1: Invalid JSON"),
    ],
)
def test_tables_and_logs_are_not_taken_for_prompts(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "a.txt")


def test_prompts_with_commas_are_no_table(read):
    assert len(read("Hello, who are you?\nWell, why not?", "a.txt")) == 2


def test_pairs_on_lines_are_pairs(read):
    def pairs(text, name):
        return [(case.text, case.document) for case in read(text, name, read_pooling_cases)]

    text = (CASES / "pairs.jsonl").read_text()
    listed = list(map(json.loads, text.splitlines()))
    indented = "\n".join(json.dumps(pair, indent=1) for pair in listed)
    for given, name in [(text, "a.jsonl"), (text, "a.txt"), (indented, "a.json"), (listed, "a.json")]:
        assert pairs(given, name) == list(map(tuple, listed))
    assert pairs(["q", "d"], "a.jsonl") == [("q", "d")]
    assert pairs(["q", "d"], "a.json") == [("q", None), ("d", None)]
    assert pairs({"path": "/rerank", "request": {"query": "q", "documents": ["d"]}}, "a.log") == [("q", "d")]
    with pytest.raises(InputError, match="a pair of texts"):
        pairs('["q", "a", "b"]\n["q", "c", "d"]', "a.jsonl")


def test_a_batch_of_rollouts_has_a_name_and_a_temperature_for_each(read):
    def rollouts(**more):
        row = json.loads((CASES / "verl-batch.jsonl").read_text()) | more
        return read(row, reader=lambda path, tell: list(read_rollouts(path, {}, tell)))

    assert [(one.name, one.prompt_ids) for one in rollouts()] == [("a #1", [0, 5, 6]), ("b #2", [0, 5, 7])]
    assert [one.sampling["temperature"] for one in rollouts(temperature=[0.5, 2])] == [0.5, 2]
    with pytest.raises(InputError, match="'uid' has 3 entries for 2 rollouts"):
        rollouts(uid=["a", "b", "c"])
