"""How a server's answers become traces, against a mock on loopback. tests/models has the real server."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import EngineError, InputError
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.job import Job
from harness.core.request import Pool, Request
from harness.core.trace import Target
from harness.engines.base import Side
from harness.engines.server import scoring
from harness.engines.server.engine import ServerEngine
from harness.families import family_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
PROMPT = [1, 2, 3]
ROWS = [{7: -0.5, 8: -1.25}, {9: -0.25, 7: -2.0}]


class Mock(ThreadingHTTPServer):
    """Lists one model, and gives each POST the next of `answers`: a document, or a status and a message."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers, self.asked = [], []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": "model", "max_model_len": 64}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, body))
        if isinstance(answer := self.server.answers.pop(0), tuple):
            self._send(answer[0], {"error": {"message": answer[1]}})
        else:
            self._send(200, answer)

    def _send(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()
    assert not mock.answers


@pytest.fixture
def run(server, tmp_path):
    """Gives the trace of a request that the server answers so. With `scored`, those tokens are scored."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 16}))
    engine = ServerEngine(f"http://127.0.0.1:{server.server_port}/v1")
    side = Side(engine, family_for(Checkpoint("model", tmp_path)), "float32", timeout=10)

    def one(*answers, scored=None, **fields):
        server.answers += answers
        jobs = [Job(0, "case", (Request if "ask" in fields else Request.of)(**{"num_logprobs": 2, **fields}))]
        with engine.start(side) as session:
            targets = scored and [Target(scored, [[] for _ in scored])]
            [(_, trace)] = session.score(jobs, targets, None) if targets else session.generate(jobs, None)
        return trace

    return one


def named(row):
    return {f"token_id:{token}": value for token, value in row.items()}


def completion(tokens=(7, 9), rows=ROWS, **changed):
    choice = {"text": "ab", "prompt_token_ids": PROMPT, "token_ids": tokens, "finish_reason": "length"}
    return {"choices": [{**choice, "logprobs": {"top_logprobs": [*map(named, rows)]}, **changed}]}


def chat(tokens=(7, 9), rows=ROWS, message=(), listed=None, **changed):
    """`listed` is how many of a row's entries stand in `top_logprobs`."""
    content = [
        {
            "token": f"token_id:{token}",
            "logprob": row[token],
            "top_logprobs": [{"token": name, "logprob": value} for name, value in named(row).items()][
                :listed
            ],
        }
        for token, row in zip(tokens, rows, strict=False)
    ]
    choice = {"message": {"content": "ab", **dict(message)}, "token_ids": tokens, "finish_reason": "length"}
    return {"prompt_token_ids": PROMPT, "choices": [{**choice, "logprobs": {"content": content}, **changed}]}


def prompt_logprobs(*rows):
    listed = [row and {str(token): {"logprob": value} for token, value in row.items()} for row in rows]
    return {"choices": [{"prompt_logprobs": listed}]}


both_routes = pytest.mark.parametrize(
    ("answer", "prompt"),
    [(completion, {"prompt": "Hi"}), (chat, {"messages": MESSAGES})],
    ids=["text", "chat"],
)


@both_routes
def test_a_generation_is_read_whole(run, server, answer, prompt):
    trace = run(answer(), **prompt)
    assert (trace.prompt_ids, trace.output_ids, trace.logprobs.rows()) == (PROMPT, [7, 9], ROWS)
    assert (trace.text, trace.stop, trace.stop_at) == ("ab", "length", 2)
    [(route, body)] = server.asked
    assert (route, body["logprobs"]) == ((CHAT, True) if answer is chat else (COMPLETIONS, 2))
    assert (body["model"], body["temperature"], body["return_token_ids"]) == ("model", 0, True)


@both_routes
@pytest.mark.parametrize(("reason", "stop"), [(None, "end token"), (9, "end token"), ("b", "stop string")])
def test_why_it_ended(run, answer, prompt, reason, stop):
    assert run(answer(finish_reason="stop", stop_reason=reason), **prompt).stop == stop


@both_routes
def test_the_best_are_kept_with_the_chosen_token(run, answer, prompt):
    row = {4: -0.5, 5: -1.0, 6: -2.0, 7: -3.0}
    assert run(answer([7], [row]), **prompt).logprobs.rows() == [{4: -0.5, 5: -1.0, 7: -3.0}]


def test_a_chats_chosen_token_need_not_be_listed_among_the_best(run, server):
    trace = run(chat([7], [{4: -0.5, 5: -1.0, 7: -3.0}], listed=2), messages=MESSAGES)
    assert (trace.logprobs.rows(), server.asked[0][1]["top_logprobs"]) == ([{4: -0.5, 5: -1.0, 7: -3.0}], 3)


@both_routes
def test_the_servers_number_for_minus_infinity(run, answer, prompt):
    assert run(answer([7], [{7: 0.0, 8: -9999.0}]), **prompt).logprobs.rows() == [{7: 0.0, 8: -math.inf}]


def test_text_that_a_parser_took_apart_is_left_to_the_stage_response(run):
    answer = chat(
        message={"content": None, "tool_calls": [{"function": {"name": "f"}}]}, finish_reason="tool_calls"
    )
    trace = run(answer, messages=MESSAGES)
    assert (trace.text, trace.stop, trace.logprobs.rows()) == (None, "end token", ROWS)
    assert [call.name for call in trace.response.calls] == ["f"]


@both_routes
@pytest.mark.parametrize(
    ("changed", "words"), [({"rows": ROWS[:1]}, "1 logprobs for 2"), ({"finish_reason": "abort"}, "'abort'")]
)
def test_an_answer_that_is_cut_short_is_a_failure(run, answer, prompt, changed, words):
    trace = run(answer(**changed), **prompt)
    assert (trace.outcome, words in trace.why) == ("failed", True)


@both_routes
@pytest.mark.parametrize("lacking", ["logprobs", "token_ids"])
def test_an_answer_with_no_logprobs_or_no_ids_is_an_error(run, answer, prompt, lacking):
    with pytest.raises(EngineError, match="lacks token ids or logprobs"):
        run(answer(**{lacking: None}), **prompt)


def test_only_a_rejected_input_is_a_refusal(run):
    assert outcome(run((400, "no such role"), prompt="Hi")) == ("refused", "HTTP 400: no such role")
    with pytest.raises(EngineError, match="HTTP 404"):
        run((404, "not found"), prompt="Hi")
    with pytest.raises(InputError, match="--num-logprobs"):
        run((400, "too many logprobs"), prompt="Hi")


def test_given_tokens_are_scored_by_the_prompt_logprobs_at_their_places(run, server):
    trace = run(completion(), prompt_logprobs(None, {2: -4.0}, {3: -5.0}, *ROWS), prompt="Hi", scored=[8, 9])
    assert (trace.prompt_ids, trace.output_ids, trace.logprobs.rows()) == (PROMPT, [8, 9], ROWS)
    route, body = server.asked[1]
    assert (route, body["prompt"], body["prompt_logprobs"]) == (COMPLETIONS, [*PROMPT, 8, 9], 2)


def test_the_prompts_own_tokens_are_scored(run):
    rows = prompt_logprobs(None, {2: -4.0}, {3: -5.0, 6: -0.5})
    trace = run(completion(), rows, prompt="Hi", prompt_positions=[2])
    assert (trace.output_ids, trace.logprobs.rows()) == ([3], [{6: -0.5, 3: -5.0}])


@pytest.mark.parametrize(
    "answer", [(400, "no"), {"choices": [{"prompt_logprobs": None}]}, prompt_logprobs(None)]
)
def test_prompt_logprobs_that_are_missing_are_not_made_up(run, answer):
    assert outcome(run(completion(), answer, prompt="Hi", prompt_positions=[2])) == (
        "refused",
        "the server gives none",
    )


def test_after_a_long_prompt_each_token_is_asked_for_by_itself(run, server, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_LOGITS", 1)
    trace = run(
        completion(), completion([8], ROWS[:1]), completion([9], ROWS[1:]), prompt="Hi", scored=[8, 9]
    )
    assert (trace.output_ids, trace.logprobs.rows()) == ([8, 9], ROWS)
    asked = [(body["prompt"], body["allowed_token_ids"]) for _, body in server.asked[1:]]
    assert asked == [(PROMPT, [8]), ([*PROMPT, 8], [9])]


@pytest.mark.parametrize(
    ("task", "route", "item", "values"),
    [
        ("embed", "/v1/embeddings", {"embedding": [0.5, -0.25]}, [[0.5, -0.25]]),
        ("classify", "/classify", {"probs": [0.75, 0.25]}, [[0.75, 0.25]]),
        ("score", "/score", {"score": 0.125}, [[0.125]]),
        ("token-embed", "/pooling", {"data": [[1, 2], [3, 4]]}, [[1, 2], [3, 4]]),
        ("token-classify", "/pooling", {"data": [[1, 0], [0, 1]]}, [[1, 0], [0, 1]]),
    ],
)
def test_a_pooling_models_output_is_read_from_its_tasks_route(run, server, task, route, item, values):
    answer, document = {"data": [item], "usage": {"prompt_tokens": 2}}, "Ho" if task == "score" else None
    trace = run(answer, prompt="Hi", ask=Pool(task, document, "q: "))
    assert (trace.pooled.values.tolist(), trace.pooled.tokens) == (values, 2)
    [(asked, body)] = server.asked
    assert (asked, body["text_1" if document else "input"], body.get("text_2")) == (route, "q: Hi", document)


def test_a_pooling_request_that_gets_no_output(run):
    embed = {"prompt": "Hi", "ask": Pool("embed")}
    assert outcome(run((400, "too long"), **embed)) == ("refused", "HTTP 400: too long")
    with pytest.raises(EngineError, match="does not serve the task embed"):
        run((404, "not found"), **embed)
    with pytest.raises(EngineError, match="not in vLLM's form"):
        run({"data": []}, **embed)


def outcome(trace):
    return trace.outcome, trace.why
