"""On a GPU the reference scores short texts together. Here a CPU is made to do so."""

import numpy as np
import pytest

from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.core.request import Request
from harness.core.trace import Target
from harness.engines.hf.worker.backend import Backend
from harness.engines.hf.worker.shortcuts import batches, prefixes
from harness.engines.local.capacity import Capacity

LENGTHS = (1, 2, 7, 7, 30, 60, 150, 199, 260)
REQUESTS = [Request(prompt_ids=[(at * 7 + n) % 200 + 5 for at in range(n)]) for n in LENGTHS]
TARGETS = [Target([*range(40, 41 + at)], [[9]] * (at + 1)) for at in range(len(LENGTHS))]


def opened(model, folder):
    """The reference, and the number of texts in each of its passes."""
    side = make_plan(Options(model=str(model)), folder).reference
    backend, sizes = Backend(**side.engine.load_arguments(side, Capacity()), gpus=[]), []
    backend.model.get_input_embeddings().register_forward_hook(lambda _m, ids, _o: sizes.append(len(ids[0])))
    return backend, sizes


def values(backend):
    traces = dict(backend.score(REQUESTS, TARGETS, None))
    rows = (zip(traces[at].logprobs.rows(), one.output_ids, strict=True) for at, one in enumerate(TARGETS))
    return np.array([[row[token], row[9], max(row.values())] for case in rows for row, token in case])


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral"])
def test_a_batch_gives_what_each_text_gives_alone(find_model, tmp_path, monkeypatch, name):
    backend, sizes = opened(find_model(f"tiny {name}"), tmp_path)
    alone = values(backend)
    assert sizes == [1] * len(LENGTHS)
    sizes.clear()
    monkeypatch.setattr(batches, "are_wanted", prefixes.can_share)
    np.testing.assert_allclose(values(backend), alone, atol=2e-4)
    assert sizes == [4, 1, 4, 1, 1]


def test_a_model_whose_texts_see_the_padding_is_not_batched(llama, tmp_path, monkeypatch):
    backend, _ = opened(llama, tmp_path)
    backend.model.model.norm.register_forward_hook(lambda _m, _a, out: out + out.mean(1, keepdim=True) / 100)
    alone = values(backend)
    monkeypatch.setattr(batches, "are_wanted", prefixes.can_share)
    np.testing.assert_array_equal(values(backend), alone)


def test_a_batch_has_a_bound():
    sequences = {at: [1] * length for at, length in enumerate([900, 400, *[300] * 4, *[10] * 150])}
    groups = {}
    for at, batch in batches.grouped(sequences):
        groups.setdefault(batch, []).append(len(sequences[at]))
    assert [len(lengths) for lengths in groups.values()] == [3, 3, 102, 46]
    assert all(len(lengths) * max(lengths) <= batches.MOST_TOKENS for lengths in groups.values())
