"""The extras: their oldest releases, and their place in the environments that are built."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import edits
from benchmarks.lora_faults import ADAPTER_CONFIG, write_adapter
from harness import doctor
from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.system.extras import EXTRAS, require_extra
from harness.families import Family
from harness.runtime.environments.recipes import LOCKED, hf_recipe, lock_file, vllm_recipe

TOO_OLD = {"lora": "0.21.3", "pooling": "5.3.0", "video": "14.0.1"}


def install(folder, package, version):
    (folder / package.replace("-", "_")).mkdir(exist_ok=True)
    (folder / package.replace("-", "_") / "__init__.py").touch()
    (about := folder / f"{package.replace('-', '_')}-0.dist-info").mkdir(exist_ok=True)
    (about / "METADATA").write_text(f"Name: {package}\nVersion: {version}")


@pytest.fixture
def with_adapter(tmp_path):
    def plan(config=(), **options):
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
        (tmp_path / "model.safetensors").write_bytes(b"weights")
        (adapter := tmp_path / "adapter").mkdir(exist_ok=True)
        (adapter / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 8, **dict(config)}))
        save_file({"q_proj.lora_A.weight": np.ones((8, 8))}, adapter / "adapter_model.safetensors")
        return make_plan(Options(str(tmp_path), prompts=["Hi"], adapters=[adapter], **options), tmp_path)

    return plan


def test_the_bounds_are_those_that_the_package_declares():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = declared["optional-dependencies"]
    assert {name: extras[name] for name in EXTRAS} == {n: [e.requirement] for n, e in EXTRAS.items()}
    assert all(">=" in requirement for group in extras.values() for requirement in group)


@pytest.mark.parametrize("name", EXTRAS)
def test_too_old_an_extra_is_refused_with_the_remedy(name, tmp_path, monkeypatch):
    extra = EXTRAS[name]
    monkeypatch.syspath_prepend(tmp_path)
    install(tmp_path, extra.package, TOO_OLD[name])
    with pytest.raises(InputError, match=f"{TOO_OLD[name]} is installed.*pip install '{extra.requirement}'"):
        require_extra(name, "This")
    assert f"pip install '{extra.requirement}'" in doctor.report()
    install(tmp_path, extra.package, f"{extra.oldest}.0.dev0")
    require_extra(name, "This")


def test_the_extras_of_another_python_are_looked_at_in_the_plan(with_adapter, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    [packages], python = tmp_path.glob("other/lib/*/site-packages"), tmp_path / "other/bin/python"
    install(packages, "transformers", "5.0.0")
    with pytest.raises(InputError, match=f"{python} -m pip install peft"):
        with_adapter(reference=f"hf@{python}")
    install(packages, "peft", "0.17.1")
    with pytest.raises(InputError, match=r"0\.17\.1 is installed"):
        with_adapter(reference=f"hf@{python}")
    install(packages, "peft", "0.22.0")
    assert with_adapter(reference=f"hf@{python}").reference.checkpoint.adapters


def test_a_built_environment_has_what_its_engine_will_import():
    assert {extra.requirement for extra in EXTRAS.values()} < set(hf_recipe("4.56.2").requirements)
    assert EXTRAS["pooling"].requirement not in hf_recipe("4.40.1").requirements  # It would not resolve.
    for recipe in (hf_recipe("4.40.1"), vllm_recipe("0.35.0", gpu=True), vllm_recipe("0.30.0", gpu=False)):
        assert {"num2words", "timm", EXTRAS["video"].requirement} <= set(recipe.requirements)
    for version in LOCKED:
        assert all(f"\n{name}==" in lock_file(version).read_text() for name in ("num2words", "timm", "av"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"alora_invocation_tokens": [5, 6]}, "aLoRA"),
        ({"invocation_string": "<judge>"}, "aLoRA"),
        ({"arrow_config": {"top_k": 3}}, "Arrow"),
        ({"peft_type": "XLORA"}, "X-LoRA"),
        ({"peft_type": "POLY"}, "Poly"),
    ],
)
def test_an_adapter_that_the_reference_would_not_apply_is_refused(with_adapter, config, words):
    with pytest.raises(InputError, match=words):
        with_adapter(config)
    assert words in with_adapter(config, reference="vllm").unmeasured
    assert with_adapter({"alora_invocation_tokens": None, "arrow_config": None}).float32_reference


def later_setting(folder):
    edits.set_config(ADAPTER_CONFIG, peft_version="99.0.0")(folder)
    edits.set_config(ADAPTER_CONFIG, use_new_kind=True)(folder)


def stray_tensor(folder):
    weights = load_file(path := folder / "adapter_model.safetensors")
    save_file({**weights, "base_model.model.nowhere.lora_A.weight": np.ones((8, 8), np.float32)}, path)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (stray_tensor, "nowhere"),
        (later_setting, "sets use_new_kind"),
    ],
)
def test_what_peft_would_pass_over_is_refused(llama, tmp_path, edit, words):
    from harness.engines.hf.worker.adapters import Adapters
    from harness.engines.hf.worker.backend import Backend

    edit(Path(adapter := write_adapter(llama, tmp_path / "adapter")))
    backend = Backend(llama, "float32", loader=Family.reference_loader, trust_remote_code=False)
    with pytest.raises(ValueError, match=words):
        Adapters(backend).switch({"folder": adapter})
