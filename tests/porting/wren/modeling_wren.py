"""Remote code as researchers write it: its own rope and attention, and no cache."""

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .configuration_wren import WrenConfig


def turned(heads, theta):
    """Each feature is paired with its neighbour."""
    length, size = heads.shape[-2:]
    speeds = 1.0 / theta ** (torch.arange(0, size, 2, device=heads.device).float() / size)
    angles = torch.outer(torch.arange(length, device=heads.device).float(), speeds)
    pairs = torch.complex(heads[..., 0::2].float(), heads[..., 1::2].float())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(heads)


class WrenAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.size = width // config.num_attention_heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.size, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.size, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, stream):
        config, projections = self.config, (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(stream).unflatten(-1, (-1, self.size)).transpose(1, 2) for project in projections)
        q, k = turned(q, config.rope_theta), turned(k, config.rope_theta)
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        return self.o_proj(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        scores = self.config.attention_gain * (q @ k.mT)
        is_later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v


class WrenMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, stream):
        return self.down_proj(nn.functional.silu(self.gate_proj(stream)) * self.up_proj(stream))


class WrenLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attn_norm, self.attn = nn.RMSNorm(config.hidden_size, config.rms_norm_eps), WrenAttention(config)
        self.mlp_norm, self.mlp = nn.RMSNorm(config.hidden_size, config.rms_norm_eps), WrenMLP(config)

    def forward(self, stream):
        stream = stream + self.attn(self.attn_norm(stream))
        return stream + self.mlp(self.mlp_norm(stream))


class WrenForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = WrenConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(WrenLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **_):
        stream = self.config.embedding_gain * self.embed_tokens(input_ids)
        for layer in self.layers:
            stream = layer(stream)
        return CausalLMOutput(logits=self.config.logit_gain * self.lm_head(self.norm(stream)))

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **_):
        return {"input_ids": input_ids}
