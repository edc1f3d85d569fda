"""The reference runs its towers while the candidate starts, and no figure may show it."""

from dataclasses import replace

import pytest
import torch

from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.core.trace import Target
from harness.engines.hf.worker.backend import Backend
from harness.engines.hf.worker.shortcuts import ahead
from harness.engines.local.capacity import Capacity
from harness.engines.worker import structure

TARGET = Target([40, 41, 42], [[43], [44], [45]])
OTHERS = ("llava-next", "llava-onevision", "chameleon", "idefics3", "paligemma", "qwen3_vl", "internvl")


def opened(model, folder):
    """The reference, the requests of a sweep, and a list that grows with each pass of the tower."""
    plan = make_plan(Options(model=str(model), size_factors=(0.25, 0.5)), folder)
    backend = Backend(**plan.reference.engine.load_arguments(plan.reference, Capacity()), gpus=[])
    passes = []
    for layer in structure.find(backend.model).vision[:1]:
        layer.module.register_forward_hook(lambda *_: passes.append(1))
    return backend, [job.request for job in plan.jobs], passes


def scores(backend, requests, **how):
    found = [trace for _, trace in backend.score(requests, [TARGET] * len(requests), None, **how)]
    assert all(trace.output_ids == TARGET.output_ids for trace in found)
    return [trace.to_json() for trace in found]


@pytest.mark.parametrize(
    "name", ["llava", "qwen2-vl", "gemma3", *(pytest.param(n, marks=pytest.mark.extended) for n in OTHERS)]
)
def test_the_scores_are_the_same_to_the_bit_and_the_tower_runs_once(find_model, tmp_path, name):
    backend, requests, passes = opened(find_model(f"tiny {name}"), tmp_path)
    plain, perturbed = scores(backend, requests), scores(backend, requests, perturbed=True)
    list(backend.look_ahead(requests))
    passes.clear()
    assert scores(backend, requests) == scores(backend, requests) == plain
    assert not passes
    assert scores(backend, requests, perturbed=True) == perturbed != plain


def test_another_image_or_adapter_is_not_given_what_was_kept(llava, tmp_path):
    backend, requests, passes = opened(llava, tmp_path)
    plain = scores(backend, requests)
    list(backend.look_ahead(requests[:1]))
    passes.clear()
    assert scores(backend, requests) == plain
    assert len(passes) == len(requests) - 1
    backend._adapters.switch = lambda _: None
    scores(backend, [replace(requests[0], adapter_files={"folder": "other"})])
    assert len(passes) == len(requests)


def test_a_capture_sees_the_tower(llava, tmp_path):
    backend, requests, passes = opened(llava, tmp_path)
    list(backend.look_ahead(requests))
    passes.clear()
    backend.capture(requests[:1], [TARGET], str(tmp_path))
    assert passes


def test_what_is_kept_has_a_bound(llava, tmp_path, monkeypatch):
    backend, requests, passes = opened(llava, tmp_path)
    monkeypatch.setattr(ahead, "MOST_BYTES", 1)
    list(backend.look_ahead(requests))
    assert len(passes) == 1


def test_a_tower_that_fails_does_so_when_it_is_scored(llava, tmp_path):
    backend, requests, _ = opened(llava, tmp_path)
    structure.find(backend.model).vision[0].module.register_forward_hook(lambda *_: 1 / 0)
    list(backend.look_ahead(requests))
    with pytest.raises(ZeroDivisionError):
        scores(backend, requests)


def test_a_value_that_cannot_be_told_has_no_key():
    values = torch.arange(4.0)
    calls = [values, values.view(2, 2), values.bfloat16(), values + 1, [values], 1, "1", None]
    assert len({ahead._key(call) for call in calls} - {""}) == len(calls)
    assert not ahead._key(object())
