"""A vLLM that can be edited, as a porter's checkout is, with the installed one left as it is."""

from __future__ import annotations

import importlib.util
import os
import shutil
from pathlib import Path

SCALING = "self.scaling = self.head_dim**-0.5"


def own_vllm(folder: Path) -> Path:
    """Gives the copy's llama.py. With `folder` on PYTHONPATH, the copy is the vLLM that runs."""
    installed = Path(importlib.util.find_spec("vllm").origin).parent  # type: ignore[union-attr, arg-type]
    shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    llama = folder / "vllm/model_executor/models/llama.py"
    text = llama.read_text()
    llama.unlink()
    llama.write_text(text)
    return llama


def scale_attention(llama: Path, factor: object) -> None:
    before, found, after = llama.read_text().partition(SCALING)
    assert found, f"{llama} no longer has the line that is edited"
    rest = after.partition("\n")[2]
    llama.write_text(f"{before}{SCALING} * {factor}\n{rest}")
