"""The package as users install it, in an environment outside the checkout."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.extended
ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv"]

USERS_TEST = """
import pytest, harness

@pytest.mark.core_model
def test_mine(parity, image_assets):
    assert "site-packages" in harness.__file__
    parity.check("HuggingFaceTB/SmolVLM-256M-Instruct", size_factors=[0.25], max_tokens=8)
"""


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_checks_the_vllm_that_is_there(tmp_path, source):
    """The new environment sees this one's engines through a path file, which spares it 6 GB."""
    python, site = tmp_path / "env/bin/python", Path(pytest.__file__).parent.parent
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    # Python 3.11 brings one that is too old for torch, and would hide the one beside the engines.
    call(python, "-m", "pip", "uninstall", "--yes", "setuptools", cwd=tmp_path)
    [own_site] = tmp_path.glob("env/lib/*/site-packages")
    (own_site / "engines.pth").write_text(str(site))
    if source == "wheel":
        call(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    call(python, "-m", "pip", "install", "--ignore-installed", "--no-deps", package, cwd=tmp_path)
    assert "Would install" not in call(
        python, "-m", "pip", "install", "--dry-run", "vllm-parity", "--no-index", cwd=tmp_path
    )
    check = ["check", "HuggingFaceTB/SmolVLM-256M-Instruct", "--size-factors", "0.25,0.5,1"]
    assert "EQUIVALENT" in call(python.with_name("vllm-parity"), *check, cwd=tmp_path)
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    assert "1 passed" in call(python, "-m", "pytest", "-m", "core_model", "test_mine.py", cwd=tmp_path)


def test_installed_on_its_own_it_has_all_that_the_reference_needs(tmp_path):
    call(*UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    # The versions that vLLM runs with, as limits on what is installed and not as a list of it.
    pins = [f"{name}=={version(name)}" for name in ("torch", "torchvision", "transformers", "pillow")]
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    call(*UV, "pip", "install", "--python", "env/bin/python", "--constraints", "pins.txt", ROOT, cwd=tmp_path)
    check = ["check", "HuggingFaceTB/SmolVLM-256M-Instruct", "--size-factors", "0.25", "--max-tokens", 4]
    candidate = ["--candidate", f"vllm@{sys.executable}"]
    assert "EQUIVALENT" in call(tmp_path / "env/bin/vllm-parity", *check, *candidate, cwd=tmp_path)
