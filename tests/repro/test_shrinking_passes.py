"""The passes of `--repro`, on made-up faults."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.case import Arrival
from harness.core.job import Job, phases
from harness.core.request import Generate, Request
from harness.repro import content, requests, tokens
from harness.repro.models import first_layers
from harness.repro.search import Search
from harness.repro.settings import fewer_settings
from harness.repro.shrinking import fewest, least

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@dataclass(frozen=True)
class Side:
    engine_args: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    jobs: tuple
    compared: frozenset | None
    candidate: Side = field(default_factory=Side)
    terms = SimpleNamespace(vocabulary=3000)


def searching(jobs, shows, compared=0, **engine_args):
    def sighting(plan, _finding, is_like=False):
        trace = SimpleNamespace(output_ids=[*range(5000, 5000 + plan.jobs[0].request.max_tokens)])
        seen = SimpleNamespace(pair=SimpleNamespace(candidate=trace))
        return SimpleNamespace(finding=None, observation=seen) if shows(plan) else None

    trial = SimpleNamespace(sighting=sighting, forget=id, executor=SimpleNamespace(session=id))
    return Search.begin(trial, Plan(tuple(jobs), frozenset({compared}), Side(engine_args)), None)


def job(index, ids, count=24, **arrival):
    request = Request(prompt_ids=list(ids), ask=Generate(count))
    return Job(index, f"case {index}", request, "traffic", arrival=Arrival("wave", **arrival))


@seeded
@given(
    st.integers(1, 70).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), max_size=5)))
)
def test_only_the_items_that_are_needed_are_left(case):
    count, needed = case
    assert fewest(range(count), needed.issubset) == sorted(needed)


@seeded
@given(st.integers(1, 40_000), st.integers(0, 40_000))
def test_a_threshold_is_found_from_above(threshold, more):
    assert threshold <= least(threshold + more, lambda count: count >= threshold) <= threshold * 1.04


def test_a_length_that_recurs_in_each_block_is_found_in_the_first():
    assert least(383, lambda count: count % 128 == 127) == 127


def test_a_cache_fault_keeps_two_requests_in_turn_and_one_shared_block():
    def shows(plan):
        groups = phases([one.arrival or Arrival("") for one in plan.jobs])
        earlier = [plan.jobs[at].request.prompt_ids for group in groups[:-1] for at in group]
        own = plan.jobs[-1].request.prompt_ids
        return len(own) > 128 and any(ids[:128] == own[:128] for ids in earlier)

    jobs = [job(0, range(900)), job(1, [5] * 40, waits=True), job(2, [*range(700), 9, 9], step=3)]
    search = searching(jobs, shows, compared=2)
    for shrink in (requests.fewer_requests, requests.plainer_order, tokens.with_filler):
        shrink(search)
    requests.shorter_outputs(search)
    tokens.shorter_prompts(search)
    assert [(one.index, one.request.max_tokens, one.arrival) for one in search.jobs] == [
        (0, 1, Arrival("wave")),
        (2, 1, Arrival("wave", waits=True)),
    ]
    assert 257 <= sum(map(len, tokens.prompts_of(search.jobs).values())) <= 266


@pytest.mark.parametrize(
    ("shows", "shortest", "length", "count"),
    [
        (lambda ids, _: 38 in ids, 1, 1, 1),
        (lambda ids, _: 38 in ids, 2, 2, 1),
        (lambda ids, _: ids[-1] % 3 == 0, 1, 1, 1),
        (lambda ids, count: count == 6 or ids[-1] == 5004, 1, 1, 1),
        (lambda ids, count: count == 6 and 38 in ids, 1, 1, 6),
        (lambda ids, _: len(ids) >= 40, 1, 40, 1),
    ],
    ids=["a token", "two positions", "some tokens", "a generated token", "decoding", "a length"],
)
def test_a_lone_request_keeps_only_the_tokens_that_matter(shows, shortest, length, count):
    def is_there(plan):
        return shows(plan.jobs[0].request.prompt_ids, plan.jobs[0].request.max_tokens)

    search = searching([job(0, range(40), 6)], is_there)
    requests.shorter_outputs(search)
    tokens.fewer_tokens(search, shortest)
    assert (len(search.jobs[0].request.prompt_ids), search.jobs[0].request.max_tokens) == (length, count)


@seeded
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60), min_size=1, max_size=4))
def test_filler_keeps_what_prompts_share_and_is_spelled_as_it_is(prompts):
    search, drawn = (
        searching([job(*one) for one in enumerate(prompts)], lambda _: True),
        tokens.filler_range(3000),
    )
    tokens.with_filler(search)
    filled = tokens.prompts_of(search.jobs)
    assert [*tokens.stretches(filled)] == [*tokens.stretches(dict(enumerate(prompts)))]
    for ids in filled.values():
        assert eval(tokens.spelled(ids, drawn, 8), {"text": lambda *n: tokens.filler(*n, drawn)}) == ids


@pytest.mark.parametrize(
    ("enough", "left"),
    [
        ([{"a", "c"}], [["a", "c"]]),
        ([{"b"}, {"d"}], [["b"], ["d"]]),
        ([{"a", "b"}, {"d"}], [["d"], ["a", "b"]]),
        ([set()], [[]]),
    ],
)
def test_flags_that_are_each_enough_are_told_from_those_needed_together(enough, left):
    def shows(plan):
        return any(names <= plan.candidate.engine_args.keys() for names in enough)

    search = searching([job(0, [1])], shows, a=1, b=2, c=3, d=4)
    others = fewer_settings(search)
    assert [[*one] for one in (search.plan.candidate.engine_args, *others)] == left


def test_a_conversation_shrinks_to_the_words_and_the_image_that_matter(tmp_path):
    content.noise_image((300, 200)).rotate(180).save(own := tmp_path / "own.png")
    content.noise_image((40, 40)).save(other := tmp_path / "other.png")
    parts = [
        {"type": "image"},
        {"type": "text", "text": "Look at the café, then go home."},
        {"type": "image"},
    ]
    messages = [{"role": "system", "content": parts[1:2]}, {"role": "user", "content": parts}]
    request = Request(messages, images=[str(other), str(own)], chat={"tools": [], "documents": []})

    def shows(plan):
        left = plan.jobs[0].request
        is_wide = any(content.open_image(path).width >= 100 for path in left.images)
        return is_wide and "tools" in left.chat and "é" in str(left.messages[-1])

    search = searching([Job(0, "case", request)], shows)
    content.less_content(search, tmp_path)
    left = search.jobs[0].request
    assert (left.messages, left.chat) == (
        [{"role": "user", "content": [{**parts[1], "text": "é"}, parts[2]]}],
        {"tools": []},
    )
    [image] = map(content.open_image, left.images)
    assert 100 <= image.width <= 104
    assert image.tobytes() == content.noise_image(image.size).tobytes()


def test_settings_that_a_fault_does_not_need_are_dropped():
    ask = Generate(8, stop=["e"], sampling={"temperature": 0.8, "top_k": 3, "repetition_penalty": 1.6})
    jobs = [replace(job(at, [1]), request=Request(prompt_ids=[1], ask=ask)) for at in range(2)]
    search = searching(jobs, lambda plan: "repetition_penalty" in plan.jobs[1].request.sampling, 1)
    requests.plainer_requests(search)
    assert [(one.request.sampling, one.request.stop) for one in search.jobs] == [
        ({"ignore_eos": True}, []),
        ({"repetition_penalty": 1.6}, []),
    ]


def test_first_layers_cut_the_text_model_and_no_tower():
    text, tower = (
        {"num_hidden_layers": 3, "layer_types": [*"abc"], "eos_token_id": [1, 2, 3]},
        {"num_hidden_layers": 3},
    )
    assert first_layers({"text_config": text, "vision_config": tower}, 3, 2) == {
        "text_config": {**text, "num_hidden_layers": 2, "layer_types": [*"ab"]},
        "vision_config": tower,
    }


def test_what_an_earlier_trial_left_in_the_engine_is_not_relied_on():
    stale = []

    def shows(plan):
        """The first request leaves a mask behind, which the second meets, in this run or the next."""
        indices = [one.index for one in plan.jobs]
        is_there, stale[:] = bool(stale) or 0 in indices, [True] * (0 in indices)
        return is_there

    search = searching([job(0, [1]), job(1, [2])], shows, compared=1)
    requests.fewer_requests(search)
    assert len(search.jobs) == 2
