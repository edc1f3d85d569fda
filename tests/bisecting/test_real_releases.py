"""`bisect` on real engines."""

import site

import pytest
from commands import run
from made_up_releases import publish, use_index

from harness.cli import cli

pytestmark = pytest.mark.engine

LOUDER_MLP = """
from importlib.machinery import SourceFileLoader

def exec_module(loader, module, run=SourceFileLoader.exec_module):
    run(loader, module)
    if module.__name__.endswith(".modeling_llama"):
        forward = module.LlamaMLP.forward
        module.LlamaMLP.forward = lambda mlp, values: 1.1 * forward(mlp, values)

SourceFileLoader.exec_module = exec_module
"""


@pytest.mark.more
def test_it_builds_and_runs_each_release_and_finds_the_first_with_the_fault(
    llama, tmp_path, monkeypatch, capsys
):
    """Each release is the installed Transformers, to which the last two add a fault."""
    for minor, change in enumerate(["", LOUDER_MLP, LOUDER_MLP]):
        paths = "\n".join([*site.getsitepackages(), "import change"])
        files = {"installed.pth": paths, "change.py": change}
        publish(tmp_path / "index", "transformers", f"9.{minor}.0", files=files)
    use_index(tmp_path / "index", monkeypatch)
    ends = ["--good", "hf@9.0.0", "--bad", "hf@9.2.0"]
    code = cli(["bisect", str(llama), *ends, "--only", "tides", "--only", "code"], standalone_mode=False)
    output = capsys.readouterr().out
    assert code == 0, output
    assert "FOUND: the fault appears in transformers 9.1.0, the release after 9.0.0." in output
    assert "decoder layer 0, MLP" in output
    assert list((tmp_path / "cache" / "environments").iterdir()) == []


@pytest.mark.extended
def test_it_finds_the_release_that_gave_mamba2s_norm_its_groups(find_model, tmp_path):
    ends = ["--bad", "hf@5.22.1", "--good", "hf@5.23.0"]
    cases = ["--only", "tides", "--only", "code"]
    code, output = run("bisect", find_model("tiny mamba2"), *ends, *cases, VLLM_PARITY_CACHE=tmp_path)
    assert code == 0, output
    assert "FOUND: the fault is gone in transformers 5.23.0, the release after 5.22.2." in output
    assert "decoder layer 0, mixer, gated_norm" in output
    assert list((tmp_path / "environments").iterdir()) == []
