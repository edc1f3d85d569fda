"""`--serve` and the arguments of one side, up to the point where a server would start."""

import pytest
from made_up_checkpoints import TEMPLATE, write_checkpoint

import harness
from harness import InputError
from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.engines.server.deployment import read_deployment

LINE = """VLLM_USE_X=1 vllm serve org/model --dtype=half \\
  --max_model_len 32k --no-enable-prefix-caching --mm-processor-kwargs.size.longest_edge 512 --seed -1 \\\r
  --lora-modules a=one '{"name": "b", "path": "two"}' --revision 1234 --enforce-eager"""


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


def test_a_line_is_read_as_a_shell_and_vllm_read_it():
    found = read_deployment(LINE, {"max_num_seqs": 2, "enforce_eager": False, "hf_overrides": {"a": 1}})
    assert (found.model, found.context, found.adapters) == ("org/model", 32000, ["one", "two"])
    assert found.variables == {"VLLM_USE_X": "1"}
    assert found.words[-5:] == ["--max-num-seqs", "2", "--no-enforce-eager", "--hf-overrides", '{"a": 1}']
    some = {"enable_prefix_caching": False, "enforce_eager": False, "seed": -1, "revision": "1234"}
    assert found.settings.items() >= some.items()
    assert found.settings["mm_processor_kwargs"] == {"size": {"longest_edge": 512}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_line_wins_over_its_config(tmp_path, encoding):
    config = tmp_path / "prod.yaml"
    config.write_text("model: a/b\r\nmax-model-len: 64\r\napi-key: [one, two]\r\n", encoding=encoding)
    alone, with_line = (read_deployment(given, {}) for given in (config, f"vllm serve c/d --config {config}"))
    assert (alone.model, alone.context, alone.keys) == ("a/b", 64, ["one", "two"])
    assert (with_line.model, with_line.context) == ("c/d", 64)
    assert read_deployment("python3 -m vllm.entrypoints.openai.api_server --model e/f", {}).model == "e/f"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("org/model", "neither a .yaml file nor"),
        ("missing.yaml", "cannot be read"),
        ("vllm serve --port 1", "names no model"),
        ("vllm serve $MODEL", "only a shell understands"),
        ("vllm serve m > log", "only a shell understands"),
        ("vllm serve m && rm x", "only a shell understands"),
        ("docker run image vllm serve m", "does not begin with"),
        ("vllm serve m --chat-template 'open", "quotes"),
        ("vllm serve m --headless", "give its URL"),
        ("vllm serve m --nnodes 2", "give its URL"),
    ],
)
def test_what_cannot_be_served_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        harness.check(serve=given)


@pytest.mark.parametrize("text", ["api-key: [secret-1234", "- a list", "apiVersion: apps/v1", ""])
def test_a_bad_config_is_refused_and_not_quoted(tmp_path, text):
    (tmp_path / "prod.yml").write_text(text)
    with pytest.raises(InputError, match=r"prod\.yml") as raised:
        harness.check(serve=tmp_path / "prod.yml")
    assert "secret" not in str(raised.value)


def test_the_reference_is_set_up_as_the_server_is(model, tmp_path):
    (tmp_path / "own.jinja").write_text(f"Own {TEMPLATE}")
    line = f"vllm serve {model} --dtype bfloat16 --max-model-len 100 --chat-template {tmp_path / 'own.jinja'}"
    plan = make_plan(Options("", serve=f"""{line} --default-chat-template-kwargs '{{"a": 1}}'"""), tmp_path)
    assert (plan.options.model, plan.candidate.dtype, plan.terms.context) == (str(model), "bfloat16", 100)
    assert plan.jobs[0].request.chat == {"chat_template": f"Own {TEMPLATE}", "chat_template_kwargs": {"a": 1}}


@pytest.mark.parametrize(
    "secret", ["--api-key {}", "--api-key={}", "--api-key first-key {}", "--hf-token '{}'"]
)
def test_the_command_that_is_shown_has_no_secret(secret):
    line = f"HF_TOKEN=not-for-eyes vllm serve m {secret.format('not-for-eyes-2')} --dtype half"
    command = Options("", serve=line).command()
    assert ("not-for-eyes" in command, "--dtype half" in command) == (False, True)


def test_an_argument_goes_to_one_side_alone(model, tmp_path):
    given = {"engine_args": {"seed": 1}, "candidate_args": {"seed": 2}, "reference_args": {"max_num_seqs": 1}}
    plan = make_plan(Options(model, reference="vllm", **given), tmp_path)
    assert (plan.reference.engine_args, plan.candidate.engine_args) == (
        {"seed": 1, "max_num_seqs": 1},
        {"seed": 2},
    )
    assert "--candidate-arg seed=2 --reference-arg max_num_seqs=1" in plan.terms.command


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference_args": {"seed": 1}}, "Give --reference vllm"),
        ({"candidate": "hf", "candidate_args": {"seed": 1}}, "Give --candidate vllm"),
        ({"candidate_args": {"no_such_thing": 1}}, "no_such_thing"),
        ({"candidate": "hf", "serve": "vllm serve m"}, "starts the candidate"),
    ],
)
def test_an_argument_that_reaches_no_side_is_refused(model, options, words):
    with pytest.raises(InputError, match=words):
        harness.check(model, **options)
