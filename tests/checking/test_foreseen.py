"""Misspelt arguments and a forgotten --trust-remote-code are bad input, and are told before a model loads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks import edits
from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.options import Options
from harness.engines.hf.engine import HfEngine
from harness.engines.local.foreseen import is_in_doubt, refuse_foreseen
from harness.engines.vllm.engine import VllmEngine
from harness.runtime.environments import contents_of

OWN_CODE = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
PROCESSOR = {"preprocessor_config.json": {"size": {"shortest_edge": 112}}}


@pytest.fixture
def model(tmp_path):
    def write(files=(), **config):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "model.safetensors").write_bytes(b"weights")
        for name, data in {"config.json": {"model_type": "llama", **config}, **dict(files)}.items():
            (folder / name).write_text(data if isinstance(data, str) else json.dumps(data))
        return str(folder)

    return write


@pytest.fixture
def plan(tmp_path):
    return lambda model, **options: make_plan(Options(model, prompts=["Hi"], **options), tmp_path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--engine-arg", "max_model_length=64"], "max_model_len? Correct or remove that --engine-arg"),
        (["--processor-arg", "do_normalise=false"], "do_normalize? Correct or remove that --processor-arg"),
        (["--processor-arg", 'images_kwargs={"do_resise": false}'], "Did you mean do_resize?"),
        (["--engine-arg", 'mm_processor_kwargs={"do_resise": false}'], "that mm_processor_kwargs"),
    ],
)
def test_a_misspelt_argument_is_exit_2_and_starts_nothing(model, tmp_path, arguments, words):
    code, output = run("check", model(PROCESSOR), *arguments, VLLM_PARITY_CACHE=tmp_path / "cache")
    assert (code, words in " ".join(output.split()), "Traceback" in output) == (2, True, False), output
    assert not (tmp_path / "cache" / "logs").exists()


def test_a_runner_raises_what_vllm_would_for_a_misspelt_argument(model):
    with pytest.raises(TypeError, match="no engine argument enforce_egaer"):
        harness.VllmRunner(model(), enforce_egaer=True)


@pytest.mark.parametrize("sides", [{}, {"reference": "vllm"}, {"candidate": "hf"}, {"inputs_only": True}])
def test_a_model_type_that_no_engine_has_needs_the_flag(model, plan, sides):
    folder = model(model_type="a_model_of_my_own", auto_map=OWN_CODE)
    with pytest.raises(InputError, match="then pass --trust-remote-code"):
        plan(folder, **sides)
    assert plan(folder, trust_remote_code=True, **sides).candidate.trust_remote_code


def test_an_embedders_own_module_needs_the_flag(model, plan):
    """Before 6.0, sentence-transformers runs such code from a folder whether it is trusted or not."""
    modules = [{"path": "", "type": "custom_st.Transformer"}]
    folder = model({"modules.json": modules}, model_type="bert", architectures=["BertModel"])
    with pytest.raises(InputError, match="then pass --trust-remote-code"):
        plan(folder)
    assert plan(folder, trust_remote_code=True).reference.task == "embed"


def test_code_that_an_engine_has_no_need_of_needs_no_flag(model, plan):
    native = {"AutoConfig": "own.Phi3Config", "AutoModelForCausalLM": "own.Phi3ForCausalLM"}
    side = plan(model(model_type="phi3", auto_map=native)).reference
    assert not is_in_doubt(side, contents_of("hf", None))
    assert is_in_doubt(plan(model(auto_map=OWN_CODE)).reference, contents_of("hf", None))
    only_vllm = plan(model(model_type="chatglm", auto_map=OWN_CODE), reference="vllm")
    assert "runs only with the Python code" in only_vllm.unmeasured


def test_arguments_from_a_checkpoints_own_code_or_a_plugin_are_let_through(
    model, plan, tmp_path, monkeypatch
):
    own = model({**PROCESSOR, "processing_own.py": "def preprocess(images, my_own_tiles=4): ..."})
    assert plan(own, processor_args={"my_own_tiles": 2}, trust_remote_code=True).reference.processor_args
    (tmp_path / "my_plugin.py").write_text("EngineArgs.my_own_parallelism = 1")
    (about := tmp_path / "my_plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-plugin\nVersion: 1")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nmine = my_plugin:register")
    monkeypatch.syspath_prepend(tmp_path)
    assert plan(own, engine_args={"my_own_parallelism": 2}).candidate.engine_args
    with pytest.raises(InputError, match="no engine argument my_own "):
        plan(own, engine_args={"my_own ": 2})


def test_another_environments_source_decides_for_it(model, plan, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "old"], check=True)
    [packages] = tmp_path.glob("old/lib/*/site-packages")
    for name, text in {
        "vllm/__init__.py": "",
        "vllm/engine/arg_utils.py": "class EngineArgs:\n    retired_option: int = 0",
        "vllm/entrypoints/llm.py": "class LLM:\n    def __init__(self, model, **kwargs): ...",
    }.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(text)
    old = f"vllm@{tmp_path}/old/bin/python"
    assert plan(model(), candidate=old, engine_args={"retired_option": 1}).candidate.engine_args
    with pytest.raises(InputError, match="no engine argument block_size"):
        plan(model(), candidate=old, engine_args={"block_size": 32})


@pytest.mark.engine
def test_every_argument_that_the_real_vllm_takes_is_let_through(model, plan):
    code = "from harness.engines.vllm.worker.api import known_arguments as k; "
    code += "print(); print(*k() - {'self', 'kwargs'})"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    side = plan(model()).candidate
    side.engine_args.update(dict.fromkeys(names))
    assert len(names) > 100
    assert refuse_foreseen(VllmEngine(), side)


def test_transformers_itself_settles_what_its_source_leaves_in_doubt(llama, llava, broken, plan):
    with pytest.raises(InputError, match=r"LlavaProcessor has no argument max_pixels.*--processor-arg"):
        harness.check(llava, processor_args={"max_pixels": 1000})
    folder = broken(llama, edits.set_config(auto_map=OWN_CODE))
    HfEngine().refuse_unsupported(plan(str(folder)).reference)
    # Transformers has this config, and no model that generates with it.
    Path(folder, "config.json").write_text(json.dumps({"model_type": "vit", "auto_map": OWN_CODE}))
    with pytest.raises(InputError, match="then pass --trust-remote-code"):
        HfEngine().refuse_unsupported(plan(str(folder)).reference)
