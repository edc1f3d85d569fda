"""What the release at commit 096651c documented. It imports only public names, and passes on that commit too.

Add to this file what a later release offers. Never take anything out.
"""

import inspect
import json
import re
from pathlib import Path

import pytest
from commands import run

import harness

DATA = Path(__file__).parent / "data"
NAMES = """IMAGE_ASSETS SIZE_FACTORS EngineError ExplicitEncoderDecoderPrompt Family HfRunner ImageTestAssets
    InputError SampleLogprobs TextPrompt VllmRunner _ImageAssets check check_logprobs_close
    check_outputs_equal register_family rescale_image_size"""
RECORD_FLAGS = """dtype suite prompt image audio cases only size-factors max-tokens num-logprobs raw-images
    engine-arg processor-arg trust-remote-code no-cache timeout"""
CHECK_FLAGS = f"{RECORD_FLAGS} reference candidate candidate-model inputs-only tolerance explain json html"
KEYWORDS = {
    "reference": "hf", "candidate": "vllm", "candidate_model": None, "dtype": "half", "suite": "edge",
    "cases": None, "max_tokens": 4, "num_logprobs": 3, "raw_images": True, "inputs_only": False,
    "tolerance": 0.1, "trust_remote_code": False, "explain": True, "no_cache": True, "timeout": 5,
    "prompts": ["a"], "images": [], "audio": [], "only": [], "size_factors": [0.5], "engine_args": {"a": 1},
    "processor_args": {}, "sanitizer": str.strip,
}  # fmt: skip
SIGNATURES = {
    "check_logprobs_close": "outputs_0_lst outputs_1_lst name_0 name_1 num_outputs_0_skip_tokens "
    "warn_on_mismatch always_check_logprobs near_tie_tol atol",
    "check_outputs_equal": "outputs_0_lst outputs_1_lst name_0 name_1",
    "rescale_image_size": "image size_factor transpose",
    "HfRunner": "model dtype auto_cls model_kwargs skip_tokenizer_init trust_remote_code",
    "HfRunner.generate_greedy": "self prompts max_tokens images videos audios",
    "HfRunner.generate_greedy_logprobs_limit": "self prompts max_tokens num_logprobs images audios videos "
    "eos_token_id stop_strings tokenizer use_cache",
    "HfRunner.generate_encoder_decoder_greedy_logprobs_limit": "self prompts max_tokens num_logprobs images",
    "VllmRunner": "model tokenizer_name dtype max_model_len max_num_seqs tensor_parallel_size "
    "distributed_executor_backend enforce_eager",
    "VllmRunner.generate_greedy": "self prompts max_tokens images videos audios",
    "VllmRunner.generate_greedy_logprobs": "self prompts max_tokens num_logprobs num_prompt_logprobs images "
    "audios videos stop_token_ids stop skip_special_tokens",
    "VllmRunner.generate_encoder_decoder_greedy_logprobs": "self prompts max_tokens num_logprobs "
    "num_prompt_logprobs skip_special_tokens",
    "VllmRunner.apply_model": "self func",
    "Family.prompt": "self turns",
    "Family.sanitize": "self text",
}


def test_names():
    assert [name for name in NAMES.split() if name not in harness.__all__ or not getattr(harness, name)] == []
    assert harness.SIZE_FACTORS == [[], [1.0], [1.0, 1.0, 1.0], [0.25, 0.5, 1.0]]
    members = ["name", "model_types", "default_prompt", "max_images", "engine_args"]
    assert all(hasattr(harness.Family, name) for name in members)


@pytest.mark.parametrize("path", SIGNATURES)
def test_arguments_keep_their_names_and_their_order(path):
    owner, _, member = path.partition(".")
    function = getattr(getattr(harness, owner), member) if member else getattr(harness, owner)
    released = SIGNATURES[path].split()
    assert list(inspect.signature(function).parameters)[: len(released)] == released


def test_keywords_of_check():
    for _ in range(2):  # Importing what a check needs must not hide the function.
        with pytest.raises(harness.InputError, match="no folder"):
            harness.check("./no/such/model", **KEYWORDS)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "check record report tiny doctor envs"),
        ("envs", "list remove"),
        ("check", CHECK_FLAGS),
        ("record", f"{RECORD_FLAGS} out engine force"),
        ("report", "html"),
    ],
)
def test_commands_and_flags(command, words):
    offered = re.findall(r"^  (?:--)?([\w-]+)", run(*command.split(), "--help")[1], re.MULTILINE)
    assert set(words.split()) <= set(offered)


def test_pytest_options_fixtures_and_marker(request, image_assets, example_prompts):
    for flag in [*CHECK_FLAGS.split(), "record", "shard"]:
        request.config.getoption(f"--parity-{flag}")
    assert request.getfixturevalue("hf_runner") is harness.HfRunner
    assert request.getfixturevalue("vllm_runner") is harness.VllmRunner
    assert callable(request.getfixturevalue("parity").check)
    assert [asset.name for asset in image_assets] == ["stop_sign", "cherry_blossom"]
    assert len(example_prompts) == 8
    assert any(line.startswith("core_model") for line in request.config.getini("markers"))


def test_its_json_opens(tmp_path):
    assert run("report", DATA / "result-format-1.json", "--html", tmp_path / "report.html")[0] == 0
    assert "decoder layer 1" in (tmp_path / "report.html").read_text()


def keys(data, path=""):
    if isinstance(data, list):
        return set().union(*(keys(item, path) for item in data))
    if not isinstance(data, dict) or path.endswith(("tokens", "pictures", "packages", "arguments")):
        return {path}
    return {path}.union(*(keys(value, f"{path}.{key}") for key, value in data.items()))


def test_its_recording_is_replayed(parity, llava):
    result = parity.check(llava, reference=DATA / "recording-format-1.parity")
    assert (bool(result), result.verdict, result.stage, result.location) == (True, "equivalent", None, None)


def test_result_attributes_and_json_fields(llava):
    def spoil(model):
        mlp = model.language_model.model.layers[1].mlp
        mlp.register_forward_hook(lambda _module, _inputs, output: output * 1.1)

    with harness.VllmRunner(llava, enforce_eager=True) as runner:
        runner.apply_model(spoil)
        result = harness.check(llava, candidate=runner, explain=True, size_factors=[0.25], max_tokens=8)
    assert (bool(result), result.verdict, result.stage) == (False, "different", "model")
    assert (result.location.part, result.location.layer, result.location.block) == ("decoder", 1, "mlp")
    assert str(result).startswith("DIFFERENT at stage model")
    assert isinstance(result.notes, list)
    case, finding = result.cases[0], result.findings[0]
    assert (case.name, case.verdict, case.stage) == ("stop_sign x0.25", "different", "model")
    assert (finding.stage, finding.case, finding.causes) == ("model", 0, [])
    assert finding.size > finding.allowance
    assert finding.message.startswith(f"token {finding.position} ")
    assert keys(json.loads((DATA / "result-format-1.json").read_text())) <= keys(result.to_json())
