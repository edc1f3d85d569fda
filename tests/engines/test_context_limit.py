"""A context that the user limited. The server here is a stand-in on loopback, which only counts tokens."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import harness
from harness.checking.plan import make_plan
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Pool, Request
from harness.core.result import Setup
from harness.core.trace import Pooled, Trace
from harness.engines.context_limit import beyond_limit, given_limit, refuse_too_long
from harness.engines.recording.engine import RecordedEngine, Recording
from harness.tiny.shared.text import write_text_model

TOO_LONG = "This model's maximum context length is 40 tokens."
TEMPLATE_TOKENS = 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    write_text_model(folder, "llama", max_position_embeddings=64)
    return str(folder)


@pytest.fixture
def serving():
    """Gives the URL of a server with a context, for which every prompt has `TEMPLATE_TOKENS`."""
    limits = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, data):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(data).encode())

        def do_GET(self):
            self.answer(200, {"data": [{"id": "m", "max_model_len": limits[0]}], "version": "1"})

        def do_POST(self):
            count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
            if TEMPLATE_TOKENS + count > limits[0]:
                return self.answer(400, {"error": {"message": TOO_LONG}})
            choice = {"prompt_token_ids": [7] * TEMPLATE_TOKENS, "text": "", "token_ids": [1] * count}
            choice |= {
                "logprobs": {"top_logprobs": [{"token_id:1": -0.1}] * count},
                "finish_reason": "length",
            }
            return self.answer(200, {"choices": [choice]})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield lambda limit: limits.append(limit) or f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def on_server(model, url, **options):
    """With a tolerance, no Transformers is started to measure noise."""
    sides = {"reference": url, "candidate": url, "dtype": "float32"}
    return harness.check(model, raw_prompts=True, tolerance=0.1, **sides, **options)


def test_what_cannot_fit_a_server_is_refused_before_anything_runs(model, serving):
    with pytest.raises(
        harness.InputError, match=r"limited to 40 tokens.*takes 64.*prompt 2.*--max-model-len"
    ):
        on_server(model, serving(40), prompts=["Hi", "qz7 " * 12], max_tokens=8)


def test_what_a_server_then_refuses_gives_no_verdict(model, serving):
    result = on_server(model, serving(40), prompts=["Hi"], max_tokens=16)
    assert (result.verdict, result.findings) == ("error", [])
    assert "limited to 40 tokens" in result.errors[0]


def test_a_server_with_the_whole_context_has_its_output_cut_there(model, serving):
    [case] = on_server(model, serving(64), prompts=["Hi"], max_tokens=50).cases
    assert len(case.token_ids) == 64 - TEMPLATE_TOKENS


def local_side(model, tmp_path, limit, **options):
    arguments = {"max_model_len": limit} if limit else {}
    options = Options(model, prompts=["Hi"], engine_args=arguments, **options)
    return make_plan(options, tmp_path).candidate


@pytest.mark.parametrize(("limit", "is_own"), [(40, True), (64, False), (None, False)])
def test_only_a_limit_below_the_checkpoints_excuses_a_refusal(model, tmp_path, limit, is_own):
    side, job = local_side(model, tmp_path, limit), Job(0, "long", Request(prompt="qz7 " * 30))
    assert bool(beyond_limit(side, [(job, Trace(refusal=TOO_LONG))])) == is_own
    assert beyond_limit(side, [(job, Trace(refusal="roles must alternate"))]) is None
    if not is_own:
        refuse_too_long(side, [job])


def test_an_output_that_ends_at_the_limit_is_no_difference(model, tmp_path):
    side, job = local_side(model, tmp_path, 40), Job(0, "long", Request.of(prompt="a", max_tokens=16))
    outputs = [(30, 10), (24, 16), (20, 10)]
    traces = [Trace([7] * prompt, output_ids=[1] * output, stop="length") for prompt, output in outputs]
    assert [bool(beyond_limit(side, [(job, trace)])) for trace in traces] == [True, False, False]


def test_text_that_a_pooling_model_cut_at_the_limit_is_no_difference(model, tmp_path):
    side = local_side(model, tmp_path, 40, task="embed")
    job = Job(0, "long", Request(prompt="a", ask=Pool("embed", truncate_prompt_tokens=-1)))
    found = [beyond_limit(side, [(job, Trace(pooled=Pooled.of([1.0], tokens)))]) for tokens in (39, 40)]
    assert list(map(bool, found)) == [False, True]


def test_a_recording_knows_the_limit_that_it_was_made_under(tmp_path):
    setup = Setup("vllm", arguments={"engine": {"max_model_len": 40}})
    Recording(setup, [], [], None).write(tmp_path / "a.parity")
    assert given_limit(RecordedEngine(tmp_path / "a.parity", tmp_path), {"max_model_len": 9}) == 40


def test_what_cannot_fit_a_local_vllm_is_refused_before_it_loads(model, tmp_path):
    with pytest.raises(harness.InputError, match=r"limited to 40 tokens.*Raise --engine-arg max_model_len"):
        make_plan(Options(model, engine_args={"max_model_len": 40}), tmp_path)
