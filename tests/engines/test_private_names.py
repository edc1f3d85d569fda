"""A change in what vLLM's private names do is an error, tried with no engine."""

import runpy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace as Made

import pytest
import torch

from harness.engines.vllm.worker import confirm


def scheduler(blocks=(), free=10):
    return Made(
        kv_cache_manager=Made(block_pool=Made(cached_block_hash_to_block=blocks)),
        encoder_cache_manager=Made(num_free_slots=free, cache_size=10),
    )


def test_a_reset_that_leaves_something_is_an_error():
    confirm.caches_are_empty(scheduler())
    confirm.media_is_fresh({"image": ["pixels", None], "video": []})
    with pytest.raises(RuntimeError, match=r"prefix cache is not empty.*Upgrade vllm-parity"):
        confirm.caches_are_empty(scheduler(blocks=["one"]))
    with pytest.raises(RuntimeError, match="encoder's cache"):
        confirm.caches_are_empty(scheduler(free=4))
    with pytest.raises(RuntimeError, match="processor's cache"):
        confirm.media_is_fresh({"image": [None]})


def test_a_name_that_is_gone_is_named():
    with pytest.raises(RuntimeError, match=r"dict has no _preprocess_chat\."):
        confirm.has_names(dict, "get", "_preprocess_chat")


@pytest.mark.parametrize(
    ("inner", "count", "compiled"),
    [
        ({"do_not_compile": False}, 1, ["0"]),
        ({"do_not_compile": True}, 1, []),
        ({}, 0, []),
        ({"renamed": False}, 1, [""]),
        ({"do_not_compile": True, "_compiled_call_impl": print}, 0, ["0"]),
    ],
)
def test_a_compiled_model_is_known_without_its_mark(inner, count, compiled):
    model = torch.nn.Sequential(torch.nn.Identity())
    vars(model[0]).update(inner)
    assert confirm.compiled_modules(model, count) == compiled


def test_the_list_of_names_sees_an_attribute_that_can_no_longer_be_assigned():
    is_plain = runpy.run_path(str(Path(__file__).with_name("vllm_names.py")))["is_plain"]

    class Owner:
        default = None
        read_only = property(print)
        handed_on = property(print, print)

    frozen = dataclass(frozen=True)(type("Frozen", (), {}))
    assert [is_plain(Owner, name) for name in ("own", "default", "read_only", "handed_on")] == [1, 1, 0, 0]
    assert not is_plain(frozen, "own")
