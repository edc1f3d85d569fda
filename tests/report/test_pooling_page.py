"""A pooling model's page, whose errors are not in nats and whose cases have no tokens."""

import numpy as np

from harness.core.evidence import CaseNoise, Evidence, Noise, Observation, Pair, Terms
from harness.core.job import Job
from harness.core.request import Pool, Request
from harness.core.result import Setup
from harness.core.trace import Pooled, Trace
from harness.report.worded import result_of


def test_a_taggers_page_shows_both_sides_labels(show):
    request = Request(prompt="Ann", ask=Pool("token-classify", probabilities="softmax"))
    scores = np.array([[0.9, 0.1], [0.3, 0.7]])
    pair = Pair(*(Trace([5, 6], pooled=Pooled.of(values)) for values in (scores, scores[[0, 0]])))
    job, noise = Job(0, "a name", request, prompt="Ann"), Noise("float32", {0: CaseNoise(1e-6, 1e-6, 2)})
    terms = Terms("tagger", "pooling", labels=("O", "<b>PER</b>"))
    page = show(
        result_of(
            Evidence(terms, [job], Setup("transformers"), Setup("vllm"), [Observation(job, pair)], noise)
        )
    )
    page.get_by_text("vllm gives").wait_for()
    text = page.inner_text("body")
    assert all(words in text for words in ("O <b>PER</b>", "O O", "1 of 2", "token 1: label 1"))
    assert "nats" not in text
    assert "Go to token" not in text
