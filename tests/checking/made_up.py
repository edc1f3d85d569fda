"""Made-up evidence, for testing the judge with no engine."""

from hypothesis import settings

from harness.compare.pairing import scored_pair
from harness.core.evidence import CaseNoise, Evidence, Noise, Observation, Pair, Terms
from harness.core.job import Job
from harness.core.request import Request
from harness.core.result import Setup
from harness.core.trace import Logprobs, Trace

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
NOISE = {"float32": 1e-5, "bfloat16": 0.02}
REFUSAL = Trace(refusal="too wide")


def trace(error=0.0, length=32, best=-0.5, **fields):
    """Token 1 is the best at each position, and every logprob is `error` too low."""
    rows = [{token: best - (token - 1) - error for token in range(1, 6)}] * length
    whole = {
        "prompt_ids": [7, 8],
        "output_ids": [1] * length,
        "stop": "length",
        "stop_at": length,
        "text": "a",
    }
    return Trace(**{**whole, "logprobs": Logprobs.from_rows(rows), **fields})


def pair(error=0.0, length=32, **candidate):
    return scored_pair(trace(length=length), trace(error, length, **candidate))


def refused():
    return Pair(REFUSAL, REFUSAL)


def evidence(pairs, dtype="float32", requests=None, **terms):
    requests = requests or [Request(prompt=f"prompt {number}") for number in range(len(pairs))]
    jobs = [Job(number, f"case {number}", request) for number, request in enumerate(requests)]
    observations = [
        Observation(
            job, each, texts=(each.reference.text, each.candidate.text) if each.candidate.text else None
        )
        for job, each in zip(jobs, pairs, strict=True)
    ]
    noise = Noise(dtype, {job.index: CaseNoise(NOISE[dtype], 4 * NOISE[dtype], 32) for job in jobs})
    sides = Setup("transformers", dtype="float32"), Setup("vllm", dtype=dtype)
    return Evidence(Terms("model", dtype=dtype, vocabulary=1000, **terms), jobs, *sides, observations, noise)
