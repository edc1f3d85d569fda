"""Which block and step of a layer one of its modules is, by its name and by when it runs."""

from __future__ import annotations

import re

import torch

from harness.engines.hf.worker.trial.replay import Replay, Run, Site, is_experts_name, is_router_name
from harness.engines.worker import structure

NAMES = {
    "attention": {
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        "qkv_proj": "query_key_value|c_attn|W?qkv",
        "o_proj": "out_proj|dense|c_proj|proj|wo",
        "q_norm": "q_layernorm|query_layernorm",
        "k_norm": "k_layernorm|key_layernorm",
    },
    "mlp": {
        "gate_proj": "w1",
        "up_proj": "(linear_)?fc1|c_fc|fc_in|dense_h_to_4h|w3",
        "activation": "act|act_fn|activation_fn",
        "gate_up_proj": "input_linear",
        "down_proj": "(linear_)?fc2|c_proj|fc_out|dense_4h_to_h|w2|output_linear",
    },
    "mixer": {"gated_norm": "norm"},
}
"""For each block, the other names that models have for a step. Any other module gives its own name."""
BERT_MLP = {"intermediate": "up_proj", "output": "down_proj"}


class Names:
    def __init__(self, replay: Replay, run: Run) -> None:
        self._replay, self._sites = replay, run.sites
        self._children = dict(replay.layer.module.named_children())

    def block(self, module: str) -> str | None:
        """A norm belongs to the block whose output it takes, or else to the one that comes next."""
        top = _top(module)
        if not self._is_outer_norm(top):
            return "mlp" if top in ("fc1", *BERT_MLP) else structure.kind_of(top, self._children[top])
        if source := self._source(top):
            return self.block(source)
        ran = list(self._sites)
        later = ran[ran.index(Site(top, "in")) :] if Site(top, "in") in ran else []
        following = next((site.module for site in later if not self._is_outer_norm(_top(site.module))), None)
        return self.block(following) if following else None

    def step(self, module: str) -> str:
        if self._is_outer_norm(module) and self.block(module):
            return "post_norm" if self._source(module) else "norm"
        if any(map(is_experts_name, self._replay.parts)) and ("shared" in module or is_router_name(module)):
            return "shared_expert" if "shared" in module else "router"
        return self.leaf(module)

    def leaf(self, module: str) -> str:
        if module.endswith("output.LayerNorm"):
            return "post_norm"
        if _top(module) in BERT_MLP:
            return BERT_MLP[_top(module)]
        name, known = module.rpartition(".")[2], NAMES.get(self.block(module) or "", {})
        return next((step for step, others in known.items() if re.fullmatch(others, name)), name)

    def has_strays(self) -> bool:
        """Whether the layer has modules that belong to none of its blocks."""
        return not all(self._is_outer_norm(name) or self.block(name) for name in self._replay.parts)

    def _is_outer_norm(self, name: str) -> bool:
        return name in self._children and structure.is_norm(self._children[name])

    def _source(self, norm: str) -> str | None:
        """The module whose output goes straight into this norm."""
        for taken in self._sites.get(Site(norm, "in"), [])[:1]:
            for site, values in self._sites.items():
                is_output = site.what == "out" and not self._is_outer_norm(site.module)
                if is_output and torch.equal(values[0], taken):
                    return site.module
        return None


def _top(module: str) -> str:
    return module.partition(".")[0]
