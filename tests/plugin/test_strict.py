"""`--parity-strict`, in pytest runs of their own."""

import json
from pathlib import Path
from unittest.mock import create_autospec

import pytest

from benchmarks.lora_faults import write_adapter
from harness import Session
from harness.vllm_compat.strict import _Replay

# As vLLM's: fixtures of its own, which give our classes. It also places the fault, so that the test need not.
CONFTEST = """
import pytest
from harness import HfRunner, VllmRunner

class Flattened(VllmRunner):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.apply_model(lambda model: model.model.norm.weight.data.mul_(0.8).numel())

@pytest.fixture
def hf_runner():
    return HfRunner

@pytest.fixture(params=["healthy", "faulty"])
def vllm_runner(request):
    return VllmRunner if request.param == "healthy" else Flattened
"""
UNCHANGED = """
from harness import check_logprobs_close

def test_model(hf_runner, vllm_runner, example_prompts):
    with vllm_runner({model!r}) as model:
        theirs = model.generate_greedy_logprobs(example_prompts[:2], 8, 5)
        model.generate_beam_search(["Hello"], 2, 2)
    with hf_runner({model!r}) as model:
        ours = model.generate_greedy_logprobs_limit(example_prompts[:2], 8, 5)
    check_logprobs_close(outputs_0_lst=ours, outputs_1_lst=theirs, name_0="hf", name_1="vllm")
    print("its own check passed")
"""
OTHER_WAYS = """
import os, pytest
from harness import IMAGE_ASSETS, VideoAsset, VllmRunner
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

LLAMA, LLAVA, QWEN, ADAPTER = {models!r}
IMAGE = IMAGE_ASSETS[0].pil_image

def flatten(model):
    model.model.norm.weight.data.mul_(0.8)

def test_no_logprobs_rules_and_the_end_of_the_context():
    with VllmRunner(LLAMA, max_model_len=32) as model:
        model.generate_greedy(["The tide"], 100)
        rules = dict(repetition_penalty=1.3, logit_bias={{70: 2.0}}, skip_special_tokens=False)
        rules["max_tokens"] = None
        model.llm.generate([{{"prompt_token_ids": [5, 6, 7]}}], SamplingParams(temperature=0, **rules))
        model.llm.generate("Hello", SamplingParams(seed=1))

def test_images_and_chat():
    with VllmRunner(LLAVA) as model:
        model.generate_greedy_logprobs(["<image>What is it?"], 8, 5, images=[IMAGE])
        content = [{{"type": "image_pil", "image_pil": IMAGE}}, {{"type": "text", "text": "And this?"}}]
        model.llm.chat([{{"role": "user", "content": content}}], SamplingParams(temperature=0, logprobs=2))

def test_video(hf_runner):
    from transformers import AutoModelForImageTextToText
    clip, prompts = VideoAsset("baby_reading", 4), ["<|vision_start|><|video_pad|><|vision_end|>What moves?"]
    videos, outputs = [(clip.np_ndarrays[:, ::4, ::4], clip.metadata)], []
    with VllmRunner(QWEN) as model:
        for keywords in (dict(), dict(use_tqdm=False)):
            outputs += model.generate_greedy_logprobs(prompts, 4, 5, videos=videos, **keywords)
    for auto_cls in (None, AutoModelForImageTextToText):
        with hf_runner(QWEN, auto_cls=auto_cls) as model:
            outputs += model.generate_greedy_logprobs_limit(prompts, 4, 5, videos=videos)
    assert len(set(tuple(output.token_ids) for output in outputs)) == 1

def test_adapter():
    with VllmRunner(LLAMA, enable_lora=True, max_loras=2) as model:
        base = model.generate_greedy_logprobs(["The tide"], 8, 5)
        tuned = model.generate_greedy_logprobs(["The tide"], 8, 5, lora_request=LoRARequest("a", 1, ADAPTER))
    assert base != tuned

def test_checked_before_it_is_changed():
    with VllmRunner(LLAMA) as model:
        model.generate_greedy(["The tide"], 8)
        model.apply_model(flatten)

def test_another_model():
    with VllmRunner(LLAMA, hf_overrides={{"rms_norm_eps": 0.1}}) as model:
        model.generate_greedy(["The tide"], 8)

def test_fault_that_a_second_run_would_not_show():
    def once(model):
        def scale(_module, _inputs, output):
            hook.remove()
            return output * 1.5
        hook = model.model.layers[1].mlp.register_forward_hook(scale)
    with VllmRunner(LLAMA) as model:
        model.apply_model(once)
        model.generate_greedy_logprobs(["The tide"], 8, 5)

@pytest.fixture(scope="module")
def shared():
    with VllmRunner(LLAMA) as model:
        model.apply_model(flatten)
        yield model

def test_fault_in_a_runner_that_outlives_the_test(shared):
    shared.generate_greedy(["The tide"], 8)

def test_fault_in_a_fork():
    with VllmRunner(LLAMA):
        pass
    if not (child := os.fork()):
        try:
            with VllmRunner(LLAMA) as model:
                model.apply_model(flatten)
                model.generate_greedy(["The tide"], 8)
        finally:
            os._exit(0)
    os.waitpid(child, 0)

def test_the_fork_left_our_engine_alone():
    with VllmRunner(LLAMA) as model:
        model.generate_greedy(["The tide"], 8)
"""


@pytest.mark.extended
def test_an_unchanged_test_fails_on_a_fault_that_its_own_check_passes(pytester, llama):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_it=UNCHANGED.format(model=llama))
    result = pytester.runpytest_subprocess("--parity-strict")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*--parity-strict: DIFFERENT at stage model*",
            "its own check passed",
            "EQUIVALENT*test_model?healthy?)",
            "Not checked: outputs of beam_search*test_model?healthy?)",
        ]
    )


def test_a_file_that_changed_under_the_runner_is_reported_to_the_check():
    session = create_autospec(Session, instance=True, side=None, incidents=[], notes=[])
    session.changed_input.return_value = "model.safetensors"
    assert _Replay(session, [], []).changed_input() == "model.safetensors"


def test_a_strict_run_that_checked_nothing_fails(pytester):
    pytester.makepyfile("def test_it(vllm_runner): assert vllm_runner")
    result = pytester.runpytest_subprocess("--parity-strict")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["Not checked: this test*test_it)", "--parity-strict checked nothing*"])


@pytest.mark.extended
def test_the_other_ways_to_generate(pytester, llama, llava, find_model):
    models = (llama, llava, find_model("tiny qwen2-vl"), str(write_adapter(llama, pytester.path / "adapter")))
    pytester.makepyfile(test_it=OTHER_WAYS.format(models=models))
    result = pytester.runpytest_subprocess("--parity-strict", "--parity-json=run.json")
    result.assert_outcomes(passed=7, failed=3)
    run = json.loads(Path("run.json").read_text())
    assert len(run["results"]) == 9
    for one in run["results"]:
        assert one["verdict"] == ("different" if "fault" in one["test"] else "equivalent"), one["test"]
    [with_images] = [one for one in run["results"] if "images" in one["test"]]
    assert with_images["stages"]["pixels"]["checked"] == 2
    unchecked = [entry["what"] for entry in run["unchecked"]]
    assert unchecked == ["outputs of an engine with hf_overrides", "sampled outputs"]
