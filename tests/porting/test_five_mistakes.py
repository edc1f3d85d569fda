"""A port of a model with remote code, through a plugin, on real engines."""

import os
import shutil
from dataclasses import astuple

import pytest
from ports import edit, installed, own_modules, published

import harness
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine
MISTAKES = [
    (
        ("return self.config.embedding_gain * self.embed", "return self.embed"),
        ("embedding", None, None, None),
        "the other side's values are those of Transformers times 0.3333",
    ),
    (
        ("is_neox_style=False", "is_neox_style=True"),
        ("decoder", 0, "attention", "rope"),
        "The rope is interleaved in Transformers and half-split on the other side",
    ),
    (
        ("config.attention_gain", "size**-0.5"),
        ("decoder", 0, "attention", "core"),
        "attention, core",
    ),
    (
        ('0),\n    "up_proj": ("gate_up_proj", 1)', '1),\n    "up_proj": ("gate_up_proj", 0)'),
        ("decoder", 0, "mlp", "gate_proj"),
        "layers.0.mlp.gate_proj and layers.0.mlp.up_proj were swapped",
    ),
    (
        ("scale=config.logit_gain", "scale=1.0"),
        ("head", None, None, None),
        "as if lm_head.weight were scaled by 2",
    ),
]
"""In the order of the data: the right code and the wrong, the place, and what is said of it."""
STALE_BLOCKS = """
from vllm.v1.core import kv_cache_utils
hashed = kv_cache_utils.hash_block_tokens
kv_cache_utils.hash_block_tokens = lambda how, parent, tokens, *more: hashed(how, parent, [0], *more)
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """The tiny checkpoint, and the file of the plugin's model."""
    folder = tmp_path_factory.mktemp("port")
    source = installed(folder / "site")
    with own_modules(folder / "modules") as patch:
        patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "vllm"))
        yield write_tiny(published(folder / "wren"), folder / "tiny", trust_remote_code=True), source


@pytest.fixture
def source(port):
    right = port[1].read_text()
    yield port[1]
    port[1].write_text(right)


@pytest.mark.extended
def test_the_default_check_names_each_mistake_in_turn(port, source):
    for (right, wrong), _, _ in MISTAKES:
        edit(source, right, wrong)
    for (right, wrong), place, words in MISTAKES:
        result = harness.check(port[0], trust_remote_code=True)
        assert result.location is not None, str(result)
        assert astuple(result.location) == place, str(result)
        assert words in str(result)
        edit(source, wrong, right)
    result = harness.check(port[0], trust_remote_code=True)
    assert (result.verdict, result.candidate.facts.implementation) == ("equivalent", "plugin"), str(result)


@pytest.mark.extended
def test_code_for_transformers_4_gets_a_short_error_with_the_hint(port, tmp_path):
    code = shutil.copytree(port[0], tmp_path / "old") / "modeling_wren.py"
    edit(code, "import torch\n", "import torch\nfrom transformers.utils import is_torch_fx_available\n")
    result = harness.check(code.parent, trust_remote_code=True)
    [error] = result.errors
    assert (result.verdict, len(error.splitlines())) == ("error", 3)
    assert "pass --reference hf@4.56.2" in error


@pytest.mark.extended
def test_a_fault_of_the_cache_is_not_put_down_to_a_batch_or_to_max_num_seqs(port, source):
    source.write_text(source.read_text() + STALE_BLOCKS)
    prompts = [f"{word} is the first word. " * 8 for word in ("Apple", "Melon")]
    result = harness.check(
        port[0], trust_remote_code=True, prompts=prompts, engine_args={"max_num_seqs": 1}, explain=True
    )
    assert "only on a warm cache" in str(result)
    assert "in a batch" not in str(result)
    assert "It still shows without each of these engine arguments: max_num_seqs." in str(result)
