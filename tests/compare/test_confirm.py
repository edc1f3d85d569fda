"""A suspect is named only if a trial bears it out. The captures here are made up."""

from functools import partial

import numpy as np
import pytest

from harness.core.capture import Capture, Step
from harness.core.result import Location
from harness.core.trace import Logprobs, Trace
from harness.diagnose.confirm import confirmed
from harness.diagnose.locate import locate

POINTS = [
    "decoder//input",
    *(f"decoder/{n}/{what}" for n in range(2) for what in ("attention", "middle", "mlp", "output")),
    "head//norm",
]
FOUND = Step(substituted=True)


def capture(error_at, logprob=-1.0, step=FOUND):
    values = {name: np.ones((4, 8)) * (1 + error_at(at)) for at, name in enumerate(POINTS)}
    trace = Trace(logprobs=Logprobs.from_rows([{1: logprob}]))
    return Capture(values, dict(zip(POINTS, POINTS, strict=True)), trace=trace, step=step)


def place(theirs, tried):
    ours, noise = capture(lambda _: 0), dict.fromkeys(POINTS, 1e-6)
    search = partial(
        locate, ours, theirs, noise, is_float32=True, is_image=np.zeros(4, bool), logprobs_differ=True
    )
    return confirmed(search, lambda point, _threshold: (ours, theirs, tried(point)), 1)


def from_mlp(at):
    return 0.01 * (at >= 3)


@pytest.mark.parametrize(
    ("step", "location"),
    [
        (FOUND, Location("decoder", 0, "mlp")),
        (Step(True, "up_proj", "mlp", (0.01, 0)), Location("decoder", 0, "mlp", "up_proj")),
        (Step(True, is_in_block=False), Location("decoder", 0)),
        (Step(substituted=False), None),
    ],
)
def test_a_location_is_as_exact_as_its_trial(step, location):
    assert place(capture(from_mlp), lambda _: capture(from_mlp, step=step)).location == location


def test_a_plain_factor_is_named():
    [cause] = place(capture(from_mlp), lambda _: capture(from_mlp)).causes
    assert cause == "At 'decoder 0 MLP', the other side's values are those of Transformers times 1.01."


def test_a_suspect_whose_replacement_changes_nothing_is_not_named():
    placement = place(capture(from_mlp), lambda _: capture(lambda _: 0))
    assert placement.location is None
    assert placement.summary.startswith("Unsure: the suspect was decoder layer 0, MLP")
    assert "All agrees up to this point: decoder 0 before the MLP" in placement.summary


def test_a_suspect_whose_replacement_does_harm_is_passed_over():
    theirs = capture(lambda at: 0.5 if at == 3 else 0.01 * (at >= 4))
    placement = place(theirs, lambda point: capture(lambda _: 0.5) if point.endswith("mlp") else theirs)
    assert (placement.location, placement.first) == (Location("decoder", 0, "mlp"), 3)
    assert "at 'decoder 0 output'" in placement.evidence[0]


@pytest.mark.parametrize(("logprob", "location"), [(-1.0, Location("head")), (-2.0, None)])
def test_the_head_is_named_only_if_it_differs_on_the_same_input(logprob, location):
    theirs = capture(lambda _: 1e-6, logprob=-2.0)
    assert place(theirs, lambda _: capture(lambda _: 1e-6, logprob)).location == location


@pytest.mark.parametrize(("is_carried", "location"), [(True, Location("embedding")), (False, None)])
def test_a_second_fault_does_not_hide_the_first(is_carried, location):
    """The attention is far off. The other side's embeddings differ a little, in earnest or by convention."""
    small, large = np.random.default_rng(0).standard_normal((2, 4, 8)) * [[[0.01]], [[1.0]]]

    def moved(first, block, stream):
        found = capture(lambda _: 0)
        for name, change in zip(POINTS, [first, block, *[stream] * 8], strict=True):
            found.values[name] += change
        return found

    other = moved(small, large, 0.5 * large + small * is_carried)
    assert place(other, lambda _: moved(small, 0, small)).location == location
