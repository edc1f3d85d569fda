"""Shrinking a checkpoint with remote code, and code that was written for Transformers 4."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from ports import AUTO_MAP, edit, own_modules, published

from harness.checkpoints.outdated import AS_REFERENCE, advice
from harness.cli.tools import tiny
from harness.core.errors import EngineError, InputError
from harness.families.shared import loading
from harness.runtime import process
from harness.runtime.environments import Environment
from harness.tiny import write_tiny

CODE = "modeling_wren.py"
GONE = ("import torch\n", "import torch\nfrom transformers.utils import is_torch_fx_available\n")
BUFFER = (
    "        self.post_init()\n",
    "        self.register_buffer('speeds', torch.ones(4), persistent=False)\n        self.post_init()\n",
)
OLD_ENGINE = """
import sys, types
sys.modules["transformers"] = types.SimpleNamespace(__version__="5.0.0")
def Backend():
    exec("{}['type']", {"__name__": "transformers_modules.old.modeling"})
"""


@pytest.fixture(autouse=True)
def _own_modules(tmp_path):
    with own_modules(tmp_path / "modules"):
        yield


@pytest.fixture
def small(tmp_path):
    return write_tiny(published(tmp_path / "wren"), tmp_path / "tiny", trust_remote_code=True)


def load(folder):
    return loading.load(str(folder), torch.float32, loading.Asked(trust_remote_code=True))[2].cpu()


def test_the_command_keeps_the_code_and_can_be_repeated(tmp_path):
    source, folder = published(tmp_path / "wren"), tmp_path / "tiny"
    for _ in range(2):
        done = CliRunner().invoke(tiny, [str(source), str(folder), "--trust-remote-code"])
        assert done.exit_code == 0, done.exception
    config, model = json.loads((folder / "config.json").read_text()), load(folder)
    assert (config["auto_map"], config["hidden_size"], len(model.layers)) == (AUTO_MAP, 128, 2)
    assert (folder / CODE).read_text() == (source / CODE).read_text()
    assert float(model(torch.arange(40)[None]).logits.detach().std()) > 1


@pytest.mark.parametrize("model_type", ["wren", "llama"])
def test_without_trust_no_code_runs(tmp_path, model_type):
    source = published(tmp_path / "wren", model_type=model_type)
    for file in source.glob("*.py"):
        file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="pass --trust-remote-code"):
        write_tiny(source, tmp_path / "tiny")
    assert [path.name for path in tmp_path.iterdir()] == ["wren"]


def test_code_that_transformers_has_taken_over_needs_no_trust_and_is_left_out(tmp_path):
    source = published(tmp_path / "wren", model_type="llama", architectures=["LlamaForCausalLM"])
    folder = write_tiny(source, tmp_path / "tiny")
    assert ("auto_map" in (folder / "config.json").read_text(), list(folder.glob("*.py"))) == (False, [])


def test_its_classes_stand_for_no_later_checkpoint(tmp_path):
    write_tiny(published(tmp_path / "wren", model_type="llama"), tmp_path / "own", trust_remote_code=True)
    assert type(load(write_tiny("type:llama", tmp_path / "usual"))) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vision_config": {}}, "takes other input than text"),
        ({"auto_map": {"AutoConfig": AUTO_MAP["AutoConfig"]}}, "names no AutoModelForCausalLM"),
        ({"auto_map": AUTO_MAP | {"AutoConfig": "lost.Config"}}, "cannot import the code of .*lost.py"),
        ({"auto_map": "modeling_wren"}, "no JSON object"),
    ],
)
def test_what_cannot_be_shrunk(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        write_tiny(published(tmp_path / "wren", **changes), tmp_path / "tiny", trust_remote_code=True)


def test_shrinking_code_for_transformers_4(tmp_path):
    edit((source := published(tmp_path / "wren")) / CODE, *GONE)
    with pytest.raises(InputError, match=r"line 4 of modeling_wren.py.*where transformers==4.56.2 is"):
        write_tiny(source, tmp_path / "tiny", trust_remote_code=True)


@pytest.mark.parametrize(
    ("change", "is_old"),
    [
        (GONE, True),
        (("import torch\n", "import torch\nimport transformers.onnx\n"), True),
        (("        self.post_init()\n", ""), True),
        (("        stream = self.config", "        transformers.DynamicCache.from_legacy_cache\n#"), True),
        (("import torch\n", "import torch\nimport a_package_of_kernels\n"), False),
        (("        stream = self.config", "        1 / 0\n#"), False),
    ],
)
def test_only_what_a_newer_transformers_breaks_gets_the_hint(small, change, is_old):
    edit(small / CODE, *change)
    edit(small / CODE, "from torch import nn\n", "import transformers\nfrom torch import nn\n")
    with pytest.raises((ImportError, AttributeError, ZeroDivisionError)) as raised:
        load(small)(torch.arange(4)[None])
    assert ("--reference hf@4.56.2" in advice(raised.value, AS_REFERENCE)) == is_old


def test_a_buffer_that_transformers_5_leaves_unset_is_refused(small):
    edit(small / CODE, *BUFFER)
    with pytest.raises(InputError, match=r"computes speeds only while .* --reference hf@4.56.2"):
        load(small)


def test_a_buffer_that_the_code_sets_again_is_kept(small):
    edit(small / CODE, *BUFFER)
    setting = "    def _init_weights(self, module):\n        self.speeds.fill_(2)\n\n    def prepare_inputs"
    edit(small / CODE, "    def prepare_inputs", setting)
    assert load(small).speeds.tolist() == [2] * 4


def test_a_worker_reports_it_in_three_lines(tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text(OLD_ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(process, "backend_module", lambda _: "engine")
    launcher = process.OwnLauncher("hf", Environment(Path(sys.executable)))
    with closing(launcher), closing(process.Worker(launcher, "Transformers")) as worker:
        worker.send("load", 60)
        with pytest.raises(EngineError) as raised:
            next(worker.receive(60))
    cause, remedy, log = str(raised.value).splitlines()
    assert (cause, log) == ("Transformers failed: KeyError: 'type'.", f"The traceback is in {worker.log}.")
    assert remedy.endswith("pass --reference hf@4.56.2.")
