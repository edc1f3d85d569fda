"""The stage `response` on made-up responses. tests/models/test_serve.py has the real servers."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from made_up import evidence, pair, trace

from harness.compare.pairing import scored_pair
from harness.core.reported import Facts
from harness.core.request import Request
from harness.core.responses import Call, Defaults, Exchange, Response, Script, ServingEvidence, Spelling
from harness.engines.server.responses import added_up
from harness.kinds.serving.defaults import NEUTRAL, probe_defaults
from harness.kinds.serving.questions import _play, question
from harness.kinds.serving.scripts import Scene
from harness.report.worded import result_of

CALL = Call("tide", '{"port": "Brest", "low": true}')
WRITTEN = '<think>Hm.</think>Wait.<tool_call>{"name": "tide", "arguments": {"port": "Brest", "low": true}}'
SCRIPT = Script(WRITTEN, "Wait.", "Hm.", [CALL], is_parsed=True)
COUNTS = {"usage": [2, 3, 5], "sizes": [2, 3, 5], "token_ids": [1, 2, 3]}
RIGHT = Response("\nWait.", "Hm.", [CALL], "tool_calls", written=WRITTEN, **COUNTS)
PLAIN = Response("At noon.", finish="length", written="At noon.", **COUNTS)


def codes(*exchanges, facts=None, **serving):
    found = evidence([pair()])
    found.serving, found.candidate.settings = (
        ServingEvidence([*exchanges], **serving),
        (facts or Facts()).shown(),
    )
    result = result_of(found)
    assert result.stage == ("response" if result.findings else None)
    assert "response" in str(result)
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("chunk", [0, 5])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"calls": [Call("tide", '{"low":true,"port":"Brest"}')]}, []),
        ({"content": ""}, ["response_part"]),
        ({"content": "<think>Hm.</think>Wait.", "reasoning": ""}, ["response_part"]),
        ({"calls": [Call("tide", '{"port": "Brest", "low": 1}')]}, ["response_part"]),
        ({"calls": [Call("tide", "")]}, ["response_part"]),
        ({"calls": [CALL, CALL]}, ["response_part"]),
        ({"calls": [Call("tide", CALL.arguments[:-1])]}, ["response_arguments"]),
        ({"calls": [Call("tide", '{"port": "Paris"}')]}, ["response_invented"]),
        ({"finish": "stop"}, ["response_finish"]),
        ({"usage": [2, 1, 3]}, ["response_usage"]),
    ],
)
def test_each_part_of_a_script_comes_back_in_its_place(change, expected, chunk):
    responses = [*[RIGHT] * bool(chunk), replace(RIGHT, chunk=chunk, **change)]
    assert codes(Exchange("a call", responses, SCRIPT)) == expected


def test_with_no_reasoning_parser_the_reasoning_stays_in_the_content():
    whole = replace(RIGHT, content="<think>Hm.</think>Wait.", reasoning="")
    exchange = Exchange("a call", [whole], replace(SCRIPT, is_parsed=False))
    assert codes(exchange) == []
    assert codes(exchange, facts=Facts(reasoning_parser="qwen3")) == ["response_part"]
    # A server at a URL names no parser, but another answer shows that it has one.
    assert codes(exchange, Exchange("another", [RIGHT], SCRIPT)) == ["response_part"]


@pytest.mark.parametrize(
    ("calls", "finish", "expected"),
    [
        ([], "length", []),
        ([Call("tide", '{"po')], "length", []),
        ([Call("tide", '{"po')], "tool_calls", ["response_finish"]),
    ],
)
def test_a_call_that_is_cut_short(calls, finish, expected):
    cut = replace(RIGHT, calls=calls, finish=finish, written=WRITTEN[:-30])
    assert codes(Exchange("cut", [cut], replace(SCRIPT, is_cut=True))) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"content": "At one.", "token_ids": [1, 2, 4]}, []),
        ({"content": "At noon"}, ["stream_differs"]),
        ({"content": " At noon."}, ["stream_differs"]),
        ({"finish": None}, ["stream_differs"]),
        ({"usage": None}, ["response_usage"]),
        ({"error": "HTTP 500: it broke"}, ["response_error"]),
    ],
)
def test_a_stream_adds_up_to_the_whole(change, expected):
    assert codes(Exchange("a chat", [PLAIN, replace(PLAIN, chunk=1, **change)])) == expected


@pytest.mark.parametrize(("answers_plainly", "expected"), [(True, ["answer_as_reasoning"]), (False, [])])
def test_an_answer_that_comes_as_reasoning(answers_plainly, expected):
    swallowed = replace(PLAIN, content="", reasoning=PLAIN.content)
    assert codes(Exchange("a chat", [swallowed]), answers_plainly=answers_plainly) == expected
    opened = replace(swallowed, prompt_end="assistant\n<think>\n")
    assert codes(Exchange("a chat", [opened]), answers_plainly=answers_plainly) == []


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (Spelling(1, " sea", [*b" sea"]), []),
        (Spelling(1, "sea", in_prompt=True, is_first=True), []),
        (Spelling(2, ""), []),
        (Spelling(1, "sea", in_prompt=True), ["logprob_text"]),
        (Spelling(1, " sea", [*b"token_id:1"]), ["logprob_text"]),
    ],
)
def test_a_logprobs_text_fits_its_token(spelling, expected):
    assert codes(Exchange("a chat", [replace(PLAIN, spellings=[spelling])]), pieces={1: " sea"}) == expected


@pytest.mark.parametrize(
    ("written", "received", "has_tools", "expected"),
    [
        ("<think>Hm.</think>Noon.", {"reasoning": "Hm.", "content": "Noon."}, False, []),
        ("<think>Hm.</think>Noon.", {"reasoning": "Hm."}, False, ["response_lost"]),
        ("<think>Hm.</think>Noon.", {"reasoning": "Noon.", "content": "Hm."}, False, ["response_altered"]),
        ("At noon.", {}, True, ["response_lost"]),
        ("At noon.", {"content": "At"}, True, ["response_lost"]),
        ('Wait. <tool_call>{"name": "ti', {"content": "Wait."}, True, []),
        ('{"name": "tide", "parameters": {}}', {}, True, []),
    ],
)
def test_a_cases_parts_account_for_its_tokens(written, received, has_tools, expected):
    response = Response(**{"finish": "length", "written": written, **COUNTS, **received})
    request = Request(messages=[], chat={"tools": [{}], "tool_choice": "none"} if has_tools else {})
    found = evidence(
        [scored_pair(trace(text=written), trace(text=None, response=response))], requests=[request]
    )
    found.serving = ServingEvidence()
    assert [finding.code for finding in result_of(found).findings] == expected


def test_a_stream_is_added_up_as_a_client_adds_it():
    def chunk(**delta):
        return {"choices": [{"delta": delta, "token_ids": [1]}]}

    def call(index, **function):
        return chunk(tool_calls=[{"index": index, "function": function}])

    chunks = [chunk(reasoning_content="H"), chunk(reasoning="m"), call(0, name="a"), call(1, name="b")]
    [choice] = added_up([*chunks, call(0, arguments="{"), call(0, arguments="}")])["choices"]
    assert (choice["message"]["reasoning"], choice["token_ids"]) == ("Hm", [1] * 6)
    functions = [one["function"] for one in choice["message"]["tool_calls"]]
    assert functions == [{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": ""}]


def test_known_defaults_are_held_against_the_checkpoints():
    defaults = Defaults(NEUTRAL | {"temperature": 0.6})
    assert codes(defaults=defaults, facts=Facts(sampling_defaults={"temperature": 0.6, "top_k": -1})) == []
    assert codes(defaults=defaults, facts=Facts(sampling_defaults={})) == ["server_defaults"]


@pytest.mark.parametrize(
    ("own", "is_busy", "expected"),
    [({}, False, None), ({"repetition_penalty": 1.9}, False, ["repetition_penalty"]), ({}, True, None)],
)
def test_a_servers_defaults_show_in_its_draws(own, is_busy, expected):
    """The checkpoint has a penalty too. On a busy server, rounding makes each answer another."""
    config, answers = {"repetition_penalty": 1.1}, []

    def respond(body):
        values = {**NEUTRAL, **config, **own, **{key: body[key] for key in NEUTRAL if key in body}}
        answers.append(drawn := hash((*values.values(), body["seed"], len(answers) * is_busy)))
        return Response(token_ids=[drawn] * 32, logprobs=[[-1.0]] * 32)

    server = SimpleNamespace(
        respond=respond, side=SimpleNamespace(checkpoint=SimpleNamespace(generation_config=config))
    )
    found = probe_defaults(server, {}, is_told=False)
    assert (found.differing, found.agreeing) == (expected, 0 if own or is_busy else 64)


@pytest.mark.parametrize(("unparsed", "is_blamed"), [("A call.", True), ("", False)])
def test_an_error_under_our_own_forcing_is_not_the_parsers(unparsed, is_blamed):
    def respond(body, chunk=0):
        return Response(error="HTTP 500") if "messages" in body else Response(written=unparsed)

    scene = Scene("a call", {"messages": []}, [1], Script("A call."))
    playwright = SimpleNamespace(forcings=lambda _: [(scene.script, {"logit_bias": {}})])
    [exchange] = _play(SimpleNamespace(respond=respond), playwright, scene)
    assert (bool(exchange.script), bool(exchange.responses)) == (is_blamed, is_blamed)


def test_a_request_for_prompt_logprobs_has_the_server_to_itself():
    """In a batch it would end a server that has LoRA on a CPU."""
    events = []

    def respond(body, chunk=0):
        events.append("prompt_logprobs" in body)
        time.sleep(0.02)
        events.append("prompt_logprobs" in body)
        return PLAIN

    checkpoint = SimpleNamespace(chat_templates="", tokenizer=None, generation_config={})
    server = SimpleNamespace(side=SimpleNamespace(checkpoint=checkpoint), respond=respond)
    found = question(server, evidence([pair()]))
    assert (events[:3], events.count(True), found.unforced) == ([True, True, False], 2, [])
