"""What an unset shell variable leaves is refused before anything runs."""

import pytest
from commands import run

import harness
from harness.core.options import Options


@pytest.mark.parametrize(
    "flag", ["prompt", "image", "audio", "video", "adapter", "only", "cases", "revision"]
)
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_value_names_its_flag(flag, blank):
    name = {"prompt": "prompts", "image": "images", "video": "videos", "adapter": "adapters"}.get(flag, flag)
    with pytest.raises(harness.InputError, match=f"--{flag} is empty"):
        harness.check("./no/such/model", **{name: blank})


def test_one_blank_prompt_among_others_exits_with_2():
    code, output = run("check", "./no/such/model", "--prompt", "Hello", "--prompt", "")
    assert (code, "--prompt is empty" in output) == (2, True)


@pytest.mark.parametrize(
    "medium", [{"images": "a.png"}, {"audio": "a.wav"}, {"videos": "a.mp4"}, {"size_factors": [1]}]
)
def test_beside_a_medium_it_stands_for_the_familys_own(medium):
    assert Options("m", prompts="", **medium).prompts == ("",)


def test_a_document_may_be_empty_and_a_query_may_not():
    assert Options("m", task="score", prompts=["a query", ""]).prompts[1] == ""
    with pytest.raises(harness.InputError, match="--prompt is empty"):
        Options("m", task="score", prompts=["", "a document"])


def test_size_factors_give_a_text_model_no_image(llama):
    with pytest.raises(harness.InputError, match="--prompt is empty"):
        harness.check(llama, prompts="", size_factors=[1])
