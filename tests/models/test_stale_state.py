"""A running engine or a cached result is used again only if all that it read is unchanged."""

import json
import shutil
import stat
from pathlib import Path

import pytest

import harness
from benchmarks import edits
from harness.core.system.files import cache_folder
from harness.engines.local.engine import LocalSession

FEW = {"prompts": ["Tell a story."], "max_tokens": 8}
REMOTE_CODE = """
import importlib, os, pathlib
from transformers import LlamaForCausalLM

class Ported(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        stored = float(pathlib.Path(os.environ["PORT_FILE"]).read_text())
        output.logits *= importlib.import_module("port_helper").SCALE * stored
        return output
"""


def references():
    return set((cache_folder() / "references").glob("*.zip"))


def test_weights_that_are_saved_during_a_check_give_no_verdict_and_spoil_no_later_one(
    llama, tmp_path, monkeypatch
):
    model, before = shutil.copytree(llama, tmp_path / "model"), references()
    (model / "its own identity.txt").write_text(str(tmp_path))
    prepare = LocalSession.prepare

    def saving(session, jobs):
        edits.scale_weight("model.norm.weight", 1.01)(model)
        prepare(session, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(LocalSession, "prepare", saving)
        result = harness.check(model, **FEW)
    assert (result.verdict, result.findings) == ("error", [])
    assert "model.safetensors changed while the check ran" in result.errors[0]
    assert references() <= before
    shutil.copy(Path(llama, "model.safetensors"), model)
    assert harness.check(model, **FEW)


def test_a_log_beside_the_weights_may_change(llama, tmp_path, monkeypatch):
    model, prepare = shutil.copytree(llama, tmp_path / "model"), LocalSession.prepare
    monkeypatch.setattr(
        LocalSession, "prepare", lambda *given: [(model / "out.txt").write_text("."), prepare(*given)]
    )
    assert harness.check(model, candidate_model=llama, **FEW)


def test_an_edit_to_the_tokenizer_of_an_engine_argument_is_seen(llama, tmp_path):
    options = {"engine_args": {"tokenizer": str(shutil.copytree(llama, tmp_path / "tokenizer"))}, **FEW}
    assert harness.check(llama, **options)
    edits.set_config("tokenizer.json", normalizer={"type": "Lowercase"})(tmp_path / "tokenizer")
    assert harness.check(llama, **options).stage == "prompt"


def test_what_remote_code_imports_and_reads_is_seen(llama, tmp_path, monkeypatch):
    """Both sides are Transformers here, so that only one engine is imported under the new variables."""
    model, code = shutil.copytree(llama, tmp_path / "model"), tmp_path / "code"
    code.mkdir()
    (model / "ported.py").write_text(REMOTE_CODE)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps({**config, "auto_map": {"AutoModelForCausalLM": "ported.Ported"}})
    )
    monkeypatch.setenv("PYTHONPATH", str(code), prepend=":")
    monkeypatch.setenv("PORT_FILE", str(code / "scale"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))

    def verdict():
        return harness.check(
            model, candidate="hf", candidate_model=llama, trust_remote_code=True, **FEW
        ).verdict

    (code / "port_helper.py").write_text("SCALE = 1")
    (code / "scale").write_text("1")
    assert verdict() == "equivalent"
    (code / "port_helper.py").write_text("SCALE = 1.25")
    assert verdict() == "different"
    (code / "scale").write_text("0.8")
    assert verdict() == "equivalent"


@pytest.mark.parametrize("name", ["references", "logs"])
def test_what_holds_prompts_is_for_its_owner_alone(llama, name):
    (cache_folder() / name).mkdir(exist_ok=True)
    (cache_folder() / name).chmod(0o755)
    assert harness.check(llama, candidate="hf", processor_args={"name": name}, **FEW)
    assert stat.S_IMODE((cache_folder() / name).stat().st_mode) == 0o700
