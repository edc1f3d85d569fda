"""A right port of Wren to vLLM. The tests edit mistakes into a copy."""

from torch import nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

FUSED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
PLAIN = {"bias": False, "return_bias": False}


class WrenAttention(nn.Module):
    def __init__(self, config, cache, prefix):
        super().__init__()
        width, heads, shared = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        size, rope = width // heads, {"rope_type": "default", "rope_theta": config.rope_theta}
        self.widths = [width, shared * size, shared * size]
        self.qkv_proj = linear.QKVParallelLinear(width, size, heads, shared, **PLAIN)
        self.rope = get_rope(size, config.max_position_embeddings, is_neox_style=False, rope_parameters=rope)
        self.attn = Attention(heads, size, config.attention_gain, shared, cache_config=cache, prefix=prefix)
        self.o_proj = linear.RowParallelLinear(width, width, **PLAIN)

    def forward(self, positions, stream):
        q, k, v = self.qkv_proj(stream).split(self.widths, dim=-1)
        return self.o_proj(self.attn(*self.rope(positions, q, k), v))


class WrenMLP(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_up_proj = linear.MergedColumnParallelLinear(width, [inner, inner], **PLAIN)
        self.act_fn, self.down_proj = SiluAndMul(), linear.RowParallelLinear(inner, width, **PLAIN)

    def forward(self, stream):
        return self.down_proj(self.act_fn(self.gate_up_proj(stream)))


class WrenLayer(nn.Module):
    def __init__(self, config, cache, prefix):
        super().__init__()
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = WrenAttention(config, cache, f"{prefix}.attn")
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = WrenMLP(config.hidden_size, config.intermediate_size)

    def forward(self, positions, stream):
        stream = stream + self.attn(positions, self.attn_norm(stream))
        return stream + self.mlp(self.mlp_norm(stream))


class WrenForCausalLM(nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        names = (f"{prefix}layers.{at}" for at in range(config.num_hidden_layers))
        self.layers = nn.ModuleList(WrenLayer(config, vllm_config.cache_config, name) for name in names)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits = LogitsProcessor(config.vocab_size, scale=config.logit_gain)

    def embed_input_ids(self, input_ids):
        return self.config.embedding_gain * self.embed_tokens(input_ids)

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        stream = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        for layer in self.layers:
            stream = layer(positions, stream)
        return self.norm(stream)

    def compute_logits(self, hidden_states):
        return self.logits(self.lm_head, hidden_states)

    def load_weights(self, weights):
        own = dict(self.named_parameters())
        for name, tensor in weights:
            module = name.split(".")[-2]
            fused, *shard = FUSED.get(module, [module])
            parameter = own[name.replace(module, fused)]
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)
