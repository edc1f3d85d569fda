"""A vLLM or a plugin that can be edited, as a porter's is, with the installed vLLM left as it is."""

from __future__ import annotations

import importlib.util
import os
import shutil
from pathlib import Path

SCALING = "self.scaling = self.head_dim**-0.5"
ON_OWN_CODE = (
    '"LlamaForCausalLM": ("transformers", "TransformersForCausalLM")',
    '"LlamaForCausalLM": ("llama", "LlamaForCausalLM")',
)
"""Later releases keep llama.py for other models, and run Llama itself on Transformers' code."""

REGISTERS = """\
def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("LlamaForCausalLM", "own_llama_model:Llama")
"""
PORTED = """\
from vllm.model_executor.models.llama import LlamaForCausalLM


class Llama(LlamaForCausalLM):
    def compute_logits(self, *args, **kwargs):
        return super().compute_logits(*args, **kwargs) * {factor}
"""


def own_plugin(folder: Path, factor: str) -> None:
    """With `folder` on PYTHONPATH, Llama's logits are scaled. A second call changes only the model's file."""
    if not (about := folder / "own_llama-1.dist-info").exists():
        about.mkdir(parents=True)
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: own_llama\nVersion: 1\n")
        (about / "entry_points.txt").write_text("[vllm.general_plugins]\nown_llama = own_llama:register\n")
        (folder / "own_llama.py").write_text(REGISTERS)
    (folder / "own_llama_model.py").write_text(PORTED.format(factor=factor))


def own_vllm(folder: Path) -> Path:
    """Gives the copy's llama.py. With `folder` on PYTHONPATH, the copy is the vLLM that runs."""
    installed = Path(importlib.util.find_spec("vllm").origin).parent  # type: ignore[union-attr, arg-type]
    shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    llama, registry = (folder / "vllm/model_executor/models" / name for name in ("llama.py", "registry.py"))
    for file in (llama, registry):
        text = file.read_text().replace(*ON_OWN_CODE)
        file.unlink()
        file.write_text(text)
    return llama


def scale_attention(llama: Path, factor: object) -> None:
    before, found, after = llama.read_text().partition(SCALING)
    assert found, f"{llama} no longer has the line that is edited"
    rest = after.partition("\n")[2]
    llama.write_text(f"{before}{SCALING} * {factor}\n{rest}")
