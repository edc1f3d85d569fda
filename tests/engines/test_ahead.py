"""What a real Transformers works out ahead saves it time and changes no logprob."""

import numpy as np
import pytest

from harness import IMAGE_ASSETS
from harness.cases.media import store_image
from harness.trace import Request, Target

TARGET = Target([40, 41, 42], [[], [], []])


@pytest.fixture
def backend(llava, monkeypatch):
    import torch

    from harness.worker.hf_backend import Backend

    monkeypatch.setattr("harness.worker.hf_loading.device", lambda: "cpu")  # It works ahead only there.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield Backend(str(llava), "float32", trust_remote_code=False)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)


@pytest.fixture
def layers(backend):
    from harness.worker import structure

    return structure.find(backend.model).vision


@pytest.fixture
def ran(layers):
    """The names of the vision layers whose MLP has run."""
    names = []
    for layer in layers:
        layer.mlp[1].register_forward_hook(lambda *_, name=layer.name: names.append(name))
    return names


@pytest.fixture
def requests(tmp_path):
    images = [str(store_image(asset.pil_image.reduce(8), tmp_path)) for asset in IMAGE_ASSETS]
    return [Request(prompt="<image>What is it?", images=[image]) for image in images]


def score(backend, requests, shaken=False):
    traces = backend.score(requests, [TARGET] * len(requests), None, shaken)
    return np.array([trace.logprobs.values for _, trace in traces])


def same(expected):
    return pytest.approx(expected, abs=2e-5)  # Fewer threads may sum in another order.


def test_it_is_used_once_and_in_any_order(backend, requests, ran, layers, tmp_path):
    expected = score(backend, requests)
    assert expected[0] != same(expected[1])
    backend.look_ahead(requests[::-1], str(tmp_path))
    ran.clear()
    assert score(backend, requests) == same(expected)
    assert not ran
    score(backend, requests)
    assert len(ran) == 2 * len(layers)


@pytest.mark.parametrize(("looked_at", "shaken"), [(1, False), (0, True)], ids=["another image", "noise"])
def test_it_stands_in_for_nothing_else(backend, requests, ran, layers, tmp_path, looked_at, shaken):
    expected = score(backend, requests[:1], shaken)
    backend.look_ahead([requests[looked_at]], str(tmp_path))
    ran.clear()
    assert (score(backend, requests[:1], shaken) == expected).all()
    assert len(ran) == len(layers)


def test_it_stops_when_the_candidate_is_ready_and_keeps_whole_layers(
    backend, requests, ran, layers, tmp_path
):
    expected, starting = score(backend, requests), tmp_path / "starting"
    starting.touch()
    layers[0].module.register_forward_hook(lambda *_: starting.unlink(missing_ok=True))
    ran.clear()
    backend.look_ahead(requests, str(starting))
    assert ran == [layers[0].name]
    assert score(backend, requests) == same(expected)
    assert len(ran) == 2 * len(layers)
