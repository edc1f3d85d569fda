"""Reading rollouts as each tool stores them, and the figures that are made of them."""

import json
import math
import tracemalloc

import numpy as np
import pytest

import harness
from harness.core.errors import InputError
from harness.kinds.rollouts.files import read_rollouts
from harness.kinds.rollouts.tally import Tally

ROW = {"prompt_token_ids": [1, 2], "completion_token_ids": [3, 4], "logprobs": [-0.5, -1.0]}
CHOICE = {"index": 0, "token_ids": [3, 4], "finish_reason": "length"}


@pytest.fixture
def read(tmp_path):
    def read(*rows, encoding="utf-8"):
        (tmp_path / "r.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding=encoding)
        return read_rollouts(tmp_path / "r.jsonl", {}, lambda _: None)

    return read


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {
            "prompt_ids": [0, 1, 2],
            "prompt_mask": [0, 1, 1],
            "completion_ids": [3, 4, 0],
            "completion_mask": [1, 1, 0],
            "sampling_per_token_logps": [-0.5, -1, 1.0],
        },
        {
            "prompt_ids": [[1, 2]],
            "completion_ids": [[3, 4]],
            "logprobs": [[[-0.1, -0.5], [-1]]],
            "logprob_token_ids": [[[9, 3], [4]]],
        },
        {
            "prompts": [0, 1, 2],
            "responses": [3, 4, 0],
            "attention_mask": [0, 1, 1, 1, 1, 0],
            "rollout_log_probs": [-0.5, -1, -1],
        },
        {
            "prompts": "Hi",
            "prompt_ids": [1, 2],
            "response_ids": [3, 4],
            "response_mask": [1, 1],
            "response_logprobs": [-0.5, -1],
        },
        {
            "prompt_token_ids": None,
            "choices": [{**CHOICE, "prompt_token_ids": [1, 2], "logprobs": {"token_logprobs": [-0.5, -1]}}],
        },
        {
            "response": {
                "body": {
                    "prompt_token_ids": [1, 2],
                    "choices": [{**CHOICE, "logprobs": {"content": [{"logprob": -0.5}, {"logprob": -1}]}}],
                }
            }
        },
        {
            "prompt_token_ids": [1, 2],
            "outputs": [
                {**CHOICE, "logprobs": [{"9": {"logprob": -0.1}, "3": {"logprob": -0.5}}, {"4": -1}]}
            ],
        },
    ],
    ids=[
        "ours",
        "TRL",
        "TRL's server",
        "verl",
        "verl's agent loop",
        "completion",
        "batch of chats",
        "RequestOutput",
    ],
)
def test_each_tools_names_give_the_same_rollout(read, row):
    [rollout] = read(row)
    assert (rollout.prompt_ids, rollout.tokens, rollout.logprobs) == ([1, 2], [3, 4], [-0.5, -1])


def test_a_tools_output_stays_as_context_and_a_null_is_not_a_number(read):
    [rollout] = read(
        {**ROW, "completion_token_ids": [3, 4, 5], "logprobs": [-1, 0, None], "response_mask": [1, 0, 1]}
    )
    assert (rollout.tokens, rollout.logprobs[:2], math.isnan(rollout.logprobs[2])) == (
        [3, 4, 5],
        [-1, None],
        True,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": [-1]}, "1 logprobs for 2"),
        ({"logprobs": None}, "no 'logprobs'"),
        ({"logprobs": [0.5, 0.2]}, "above 0"),
        ({"logprobs": [[-1, -2], [-1, -2]]}, r"logprobs\[0\]"),
        ({"completion_token_ids": [3, -100]}, r"completion_token_ids\[1\]"),
        ({"completion_mask": [1]}, "1 entries for 2"),
        ({"response_ids": [5, 6]}, "same field"),
        ({"repetition_penalty": 1.2}, "raw_logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"photo": "a.png"}, "'images'"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(read, change, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        list(read(ROW, {**ROW, **change}))


@pytest.mark.parametrize(
    "options", [{"candidate": "vllm"}, {"seed": 1}, {"engine_args": {"max_model_len": 9}}]
)
def test_options_that_would_make_an_output_are_refused(options):
    with pytest.raises(InputError, match="the file is the candidate"):
        harness.check("any", rollouts="any.jsonl", **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_large_file_is_never_held_whole(read, encoding):
    rollouts = read(*[{**ROW, "_text": "x" * 20_000}] * 200, encoding=encoding)
    tracemalloc.start()
    count = sum(rollout.tokens == [3, 4] for rollout in rollouts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 1e6) == (200, True)


def test_the_running_figures_are_those_of_all_tokens_at_once():
    logs, tally = np.random.default_rng(0).normal(0, 0.15, (50, 100)), Tally()
    for rollout in logs:
        tally.add(rollout, np.arange(100))
    figures, ratios = tally.figures(50, "raw"), np.exp(logs)
    assert (tally.mean, tally.worst) == pytest.approx((np.abs(logs).mean(), np.abs(logs).max()))
    assert figures.k3 == pytest.approx((ratios - 1 - logs).mean())
    assert figures.mult_prob_error == pytest.approx(np.exp(np.abs(logs)).mean())
    assert figures.tokens_clipped == pytest.approx(((ratios < 0.8) | (ratios > 1.2)).mean())
    shares = [0, 0.01, 0.05, 0.5, 0.95, 0.99, 1]
    assert list(figures.token_ratio.values()) == pytest.approx(np.quantile(ratios, shares), rel=3e-3)
    assert figures.sequence_ratio["max"] == pytest.approx(ratios.prod(axis=1).max())
    assert figures.error_by_position[1] == pytest.approx(np.abs(logs[:, 2:4]).mean())


def test_empty_lists_in_a_table_are_no_batch(tmp_path):
    (tmp_path / "r.csv").write_text("prompt_ids,completion_ids,logprobs\n[1],[],[]\n")
    assert [rollout.tokens for rollout in read_rollouts(tmp_path / "r.csv", {}, lambda _: None)] == [[]]
