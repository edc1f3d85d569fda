"""When a location is named, and when the answer is that it is unsure."""

import numpy as np

from harness.core.capture import Capture
from harness.core.result import Location
from harness.diagnose.locate import locate

POINTS = [
    "decoder//input",
    *(f"decoder/{n}/{w}" for n in range(3) for w in ("attention", "middle", "mlp", "output")),
    "head//norm",
]


def place(error_at, missing=(), logprobs_differ=True):
    ours = {name: np.ones((4, 8)) for name in POINTS}
    theirs = {name: ours[name] * (1 + error_at(at)) for at, name in enumerate(POINTS) if name not in missing}
    modules, noise = dict(zip(POINTS, POINTS, strict=True)), dict.fromkeys(POINTS, 1e-6)
    options = {"is_float32": True, "is_image": np.zeros(3, bool), "logprobs_differ": logprobs_differ}
    return locate(Capture(ours, modules), Capture(theirs, modules), noise, **options)


def test_the_first_jump_is_named():
    assert place(lambda at: 1e-3 * (at >= 7)).location == Location("decoder", 1, "mlp")


def test_a_difference_after_all_modules_is_in_the_head_only_if_it_showed_again():
    assert place(lambda at: 1e-6).location == Location("head")
    assert place(lambda at: 1e-6, logprobs_differ=False).location is None


def test_an_error_that_creeps_up_is_not_placed():
    placement = place(lambda at: 1e-6 * 2**at)
    assert placement.location is None
    assert placement.summary.startswith("Unsure")


def test_a_convention_that_leaves_the_stream_alone_is_passed_over():
    assert place(lambda at: 0.5 if at == 1 else 1e-3 * (at >= 9)).location == Location(
        "decoder", 2, "attention"
    )


def test_unmatched_modules_make_the_answer_less_exact():
    assert place(lambda at: 1e-3 * (at >= 5), missing=POINTS[5:8]).location == Location("decoder", 1)
    assert place(lambda at: 1e-3 * (at >= 5), missing=POINTS[5:9]).location is None
    assert "could not be matched" in place(lambda at: 0, missing=POINTS).summary
