"""What the judge says of an early stop, and of pixels that differ a little."""

from dataclasses import replace

import pytest
from made_up import evidence, pair, trace

from harness.compare.pairing import scored_pair
from harness.core.request import Request
from harness.core.result import Finding, Remark
from harness.report.worded import result_of

SAME = {"processor resample": "bicubic", "processor image_mean": [0.5], "processor backend": "pil"}


def test_an_early_stop_names_its_token_and_brings_no_text_finding():
    stopped = scored_pair(trace(stop="unfinished", text="a."), trace(stop="end token", text="a"))
    result = result_of(replace(evidence([stopped]), tokens={1: "."}))
    assert [finding.message for finding in result.findings] == [
        "vllm stops after 32 tokens, at the end token '.', id 1, and transformers would go on"
    ]
    assert (result.stage, result.stages["text"].status) == ("sampling", "not checked")


def test_text_that_differs_with_the_same_stop_is_still_found():
    assert result_of(evidence([pair(text="b")])).stage == "text"


def causes(theirs, asked=None, pillow="12"):
    found = evidence([pair()], requests=[Request(prompt="a", images=["a.png"], processor_args=asked or {})])
    facts = {"count": 1, "total": 2, "reference": 0.1, "candidate": 0.11}
    small = Finding(
        "pixels", size=0.01, code="pixel_values", facts=facts, remarks=[Remark("resize_back_end")]
    )
    found.observations = [replace(found.observations[0], pixels_compared=True, pixel_difference=small)]
    found.reference.settings, found.candidate.settings = SAME, theirs
    found.reference.packages, found.candidate.packages = {"pillow": "12"}, {"pillow": pillow}
    return " ".join(result_of(found).findings[0].causes)


@pytest.mark.parametrize("back_end", ["pil", "torchvision"])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("resample", "bilinear", "resample differs: transformers bicubic, vllm bilinear."),
        ("image_mean", [0.49], "image_mean differs: transformers [0.5], vllm [0.49]."),
    ],
)
def test_a_changed_setting_is_named_and_the_back_end_is_not_blamed(name, value, words, back_end):
    assert causes(SAME | {f"processor {name}": value, "processor backend": back_end}).endswith(words)


def test_the_back_end_is_blamed_only_if_it_differs_or_is_not_known():
    assert causes(SAME) == ""
    assert "transformers uses pil and vllm torchvision" in causes(SAME | {"processor backend": "torchvision"})
    assert "other versions of Pillow" in causes(SAME, pillow="11")
    assert "could not be read" in causes({})


def test_a_setting_that_the_request_overrides_is_no_cause():
    assert causes(SAME | {"processor resample": "box"}, {"images_kwargs": {"resample": 2}}) == ""


def test_an_error_in_a_runner_up_says_which_token_the_output_has():
    off = trace()
    off.logprobs.values[3, 2] -= 0.5
    result = result_of(replace(evidence([scored_pair(trace(), off)]), tokens={1: " a", 3: " its"}))
    assert result.findings[0].message == "token 3 ' its' (in place of ' a'): transformers -2.50, vllm -3.00"
