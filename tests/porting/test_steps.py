"""The search for a step, with a second model in this process as the other side."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from wren import modeling_wren
from wren.configuration_wren import WrenConfig

from harness.engines.hf.worker.trial import run_trial
from harness.engines.worker.focus import Focus
from harness.tiny.shrinking.weights import randomise

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
TOKENS = torch.arange(3, 23)[None]
GAIN, HEAD = 0.125, 16


def heads(rows):
    return rows.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Core(nn.Module):
    """Like vLLM's, it takes a row for each token, and keys that are not repeated."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, q, k, v):
        how = {"is_causal": True, "scale": self.gain, "enable_gqa": True}
        return nn.functional.scaled_dot_product_attention(*map(heads, (q, k, v)), **how).transpose(1, 2)


class PortedAttention(nn.Module):
    def __init__(self, given, half_split=False, theta=1e4, gain=GAIN, clip=torch.inf):
        super().__init__()
        for name, module in given.named_children():
            self.add_module(name, module)
        self.attn, self.theta, self.clip = Core(gain), theta, clip
        self.order = torch.arange(HEAD).view(2, -1).T.flatten() if half_split else torch.arange(HEAD)

    def rope(self, rows):
        turned = modeling_wren.turned(heads(rows.clamp(-self.clip, self.clip))[..., self.order], self.theta)
        return turned[..., self.order.argsort()].transpose(1, 2).flatten(2)

    def forward(self, hidden_states, **others):
        q, k, v = (project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj))
        output = self.o_proj(self.attn(self.rope(q), self.rope(k), v).flatten(2))
        return (output, None) if others else output


def build(kind):
    if kind == "wren":
        model = modeling_wren.WrenForCausalLM(WrenConfig(**SIZES))
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES)
        )
    randomise(model, 0)
    return model.eval()


def ported(reference, **how):
    other = copy.deepcopy(reference)
    layer = getattr(other, "model", other).layers[0]
    name = "attn" if hasattr(layer, "attn") else "self_attn"
    setattr(layer, name, PortedAttention(getattr(layer, name), **how))
    return other


def step(reference, other, block, folder):
    point = f"decoder/0/{block}"
    with torch.no_grad():
        focus = Focus(other, point)
        other(TOKENS, use_cache=False)
        seen = focus.finish(str(folder))["focus"]
        run = partial(reference, TOKENS, use_cache=False)
        found = run_trial(reference, run, str(folder), point, seen, 1e-5, [])["step"]
    assert "failure" not in found
    return found


def _scaled_first(self, q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", GAIN * q, k)
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ v


def _heads_as_batch(self, q, k, v):
    mask = torch.full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    return torch.baddbmm(mask, q[0], k[0].mT, alpha=GAIN).softmax(-1) @ v


def _by_kernel(self, q, k, v):
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=GAIN)


@pytest.mark.parametrize(
    "attend", [modeling_wren.WrenAttention.attend, _scaled_first, _heads_as_batch, _by_kernel]
)
@pytest.mark.parametrize(
    ("mistake", "name", "others", "pairs"),
    [
        ({"half_split": True}, "rope", [], [("interleaved", "half-split")]),
        ({"theta": 500.0}, "rope", [], []),
        ({"gain": 0.25}, "core", [], []),
        ({"half_split": True, "gain": 0.25}, "rope", ["core"], [("interleaved", "half-split")]),
        ({"clip": 1.0}, None, [], []),
    ],
)
def test_an_attention_that_is_written_out(tmp_path, monkeypatch, attend, mistake, name, others, pairs):
    monkeypatch.setattr(modeling_wren.WrenAttention, "attend", attend)
    reference = build("wren")
    found = step(reference, ported(reference, **mistake), "attention", tmp_path)
    assert (found.get("name"), found.get("others", [])) == (name, others)
    assert [(facts["own"], facts["other"]) for facts in found.get("weights", [])] == pairs


def test_the_pairs_of_a_rope_that_transformers_has_are_named(tmp_path):
    reference = build("llama")
    found = step(reference, ported(reference, gain=HEAD**-0.5), "attention", tmp_path)
    assert found["name"] == "rope"
    assert found["weights"] == [{"code": "rope_pairs", "own": "half-split", "other": "interleaved"}]


@pytest.mark.parametrize(
    ("kind", "block", "one", "other"),
    [
        ("wren", "mlp", "mlp.gate_proj", "mlp.up_proj"),
        ("wren", "attention", "attn.k_proj", "attn.v_proj"),
        ("qwen3", "attention", "self_attn.k_proj", "self_attn.v_proj"),
    ],
)
def test_swapped_projections(tmp_path, kind, block, one, other):
    wrong = copy.deepcopy(reference := build(kind))
    first, second = (getattr(wrong, "model", wrong).layers[0].get_submodule(name) for name in (one, other))
    first.weight, second.weight = second.weight, first.weight
    found = step(reference, wrong, block, tmp_path)
    [facts] = found["weights"]
    assert (found["name"], facts["code"]) == (one.partition(".")[2], "as_if_swapped")
    assert (facts["name"].endswith(one), facts["other"].endswith(other)) == (True, True)


@pytest.mark.parametrize(
    ("block", "module", "start", "parts"),
    [
        ("mlp", "mlp.gate_up_proj", 0, ("first half", "second half")),
        ("attention", "self_attn.qkv_proj", 64, ("keys", "values")),
    ],
)
def test_swapped_parts_of_a_fused_projection(tmp_path, block, module, start, parts):
    wrong = copy.deepcopy(reference := build("phi3"))
    rows = wrong.model.layers[0].get_submodule(module).weight.data[start:]
    rows.copy_(rows.roll(len(rows) // 2, dims=0))
    [facts] = step(reference, wrong, block, tmp_path)["weights"]
    assert (facts["code"], facts["part"], facts["other"]) == ("as_if_parts_swapped", *parts)


def test_another_activation_is_no_swap(tmp_path):
    wrong = copy.deepcopy(reference := build("llama"))
    wrong.model.layers[0].mlp.act_fn = nn.GELU()
    found = step(reference, wrong, "mlp", tmp_path)
    assert (found["name"], found.get("weights")) == ("activation", None)
