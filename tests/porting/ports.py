"""Wren, a made-up architecture: its checkpoint with remote code, and its plugin for vLLM."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.tiny.shared.tokenizer import chat_template, write_tokenizer

HERE = Path(__file__).parent
AUTO_MAP = {
    "AutoConfig": "configuration_wren.WrenConfig",
    "AutoModelForCausalLM": "modeling_wren.WrenForCausalLM",
}


@contextmanager
def own_modules(folder):
    """Transformers copies remote code into a cache, and imports it from there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))
        patch.setenv("HF_MODULES_CACHE", str(folder))
        patch.setattr(sys, "path", list(sys.path))
        _forget_modules()
        yield patch
        _forget_modules()


def _forget_modules():
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def published(folder, **changes):
    """At full size, as on the Hub, less the weights."""
    shutil.copytree(HERE / "wren", folder)
    vocabulary = write_tokenizer(folder, template=chat_template())
    config = {
        "model_type": "wren",
        "architectures": ["WrenForCausalLM"],
        "auto_map": AUTO_MAP,
        "vocab_size": len(vocabulary.ids),
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        **vocabulary.token_config,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def installed(site):
    """The plugin, in a folder for PYTHONPATH. Gives its model's file."""
    shutil.copytree(HERE / "plugin", site)
    (about := site / "wren_port-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: wren_port\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nwren_port = wren_port:register\n")
    return site / "wren_port" / "model.py"


def edit(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1, old
    file.write_text(text.replace(old, new))
