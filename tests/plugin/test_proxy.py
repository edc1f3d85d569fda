"""The proxy behind `VllmRunner.llm` and the reading of its calls, with plain objects in vLLM's place."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from harness import AUDIO_ASSETS, IMAGE_ASSETS, EngineError, InputError, check_embeddings_close
from harness.runtime.worker import pickles, remote
from harness.vllm_compat.llm_calls import Call, Unchecked
from harness.vllm_compat.prompts import as_inputs, beyond_request, media_in
from harness.vllm_compat.proxy import LLM, Link, Made, Proxy


class ModelConfig:
    def __init__(self):
        self.names, self.labels = ["a", "b"], {0: "no"}

    def get_width(self):
        return 7


class Engine:
    def __init__(self):
        self.config, self.cache, self.layers = ModelConfig(), {}, [SimpleNamespace(scale=1)]

    def lock(self):
        return threading.Lock()

    def is_own(self, config):
        return config is self.config

    def fail(self):
        raise KeyError("gone")


class Session:
    """Both the session and the runner, with the worker's end in this process."""

    patched, worker = False, True

    def __init__(self):
        self.engine = Engine()
        self.link = Link(self, self)
        self.proxy = Proxy(self.link, LLM).engine

    def remote(self, message, _resets):
        return json.loads(json.dumps(remote.answer(self, message, [])))

    def hand_over(self):
        self.patched = True

    def _before_change(self):
        pass


def test_reading_changes_nothing_and_sees_later_changes():
    session = Session()
    config, cache = session.proxy.config, session.proxy.cache
    assert (config.names, list(config.names), config.get_width()) == (["a", "b"], ["a", "b"], 7)
    assert isinstance(config, ModelConfig)
    assert dict(config.labels) == {0: "no"}
    assert not cache
    assert not hasattr(config, "other")
    session.engine.cache["left"] = 1
    assert (len(cache), "left" in cache, cache.get("left")) == (1, True, 1)
    assert not session.patched


@pytest.mark.parametrize(
    ("change", "happened"),
    [
        (lambda e: setattr(e.config, "names", 3), lambda e: e.config.names == 3),
        (lambda e: e.config.names.append("c"), lambda e: len(e.config.names) == 3),
        (lambda e: e.cache.update(a=1), lambda e: e.cache == {"a": 1}),
        (lambda e: [setattr(layer, "scale", 2) for layer in e.layers], lambda e: e.layers[0].scale == 2),
    ],
)
def test_a_write_reaches_the_engine_and_marks_it(change, happened):
    session = Session()
    change(session.proxy)
    assert happened(session.engine)
    assert session.patched


def test_what_cannot_be_copied_stays_and_a_proxy_can_be_an_argument():
    session = Session()
    lock = session.proxy.lock()
    assert (lock.locked(), lock.acquire(), lock.locked()) == (False, True, True)
    assert session.proxy.is_own(session.proxy.config)


def test_an_error_is_of_both_classes():
    session = Session()
    with pytest.raises(KeyError, match="gone") as raised:
        session.proxy.fail()
    assert isinstance(raised.value, EngineError)


def test_only_a_config_outlives_its_runner():
    session = Session()
    config, cache = session.proxy.config, session.proxy.cache
    session.link.close()
    assert (config.names, config.get_width()) == (["a", "b"], 7)
    with pytest.raises(InputError, match="closed"):
        len(cache)


def test_engine_arguments_that_json_would_change_arrive_unchanged():
    given = {
        "seed": 1,
        "hf_overrides": {"id2label": {0: "no"}},
        "pooler_config": SimpleNamespace(task="embed"),
    }
    packed = json.loads(json.dumps(pickles.packed(given, [])))
    assert pickles.unpacked(packed) == given
    assert pickles.shown(packed) == {"seed": 1} | dict.fromkeys(list(given)[1:], "(a Python object)")


@pytest.mark.parametrize(
    ("prompt", "sampling", "keywords", "what"),
    [
        ("a", {"temperature": 0.5}, {}, "sampled"),
        (np.zeros((2, 4)), {}, {}, "prompt_embeds"),
        ({"prompt": "a", "multi_modal_data": {"image": np.zeros((2, 4))}}, {}, {}, "image data"),
        ("a", {"structured_outputs": object()}, {}, "structured_outputs"),
        ("a", {"from_a_later_vllm": 1}, {}, "from_a_later_vllm"),
        ("a", {}, {"tokenization_kwargs": {"truncate_prompt_tokens": 3}}, "tokenization_kwargs"),
    ],
)
def test_a_call_that_a_request_cannot_hold_is_named(prompt, sampling, keywords, what, tmp_path):
    call = Call("generate", ([prompt], Made("", **{"temperature": 0, **sampling})), keywords)
    with pytest.raises(Unchecked, match=what):
        call.request(0, None, tmp_path)


def test_a_list_of_frames_is_one_video_and_the_assets_can_be_requests():
    frames, clips = [IMAGE_ASSETS[0].pil_image] * 3, [asset.audio_and_sample_rate for asset in AUDIO_ASSETS]
    inputs = as_inputs(["a", "b"], None, [frames, [frames, frames]], clips, raw=False)
    assert [len(media_in(one)["video"]) for one in inputs] == [1, 2]
    assert not any(map(beyond_request, inputs))
    assert len(clips[0][0]) > len(clips[1][0]) > 0


@pytest.mark.parametrize("other", [[1, 0.1], [0, 0], [1, np.nan], [1, 0, 0]])
def test_embeddings_that_are_not_close(other):
    names = {"name_0": "hf", "name_1": "vllm", "embeddings_0_lst": np.array([[2.0, 0]])}
    check_embeddings_close(embeddings_1_lst=[[1, 0.01]], **names)
    with pytest.raises(AssertionError, match="Embedding 0"):
        check_embeddings_close(embeddings_1_lst=[other], **names)
