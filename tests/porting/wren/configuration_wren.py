"""The config of a made-up architecture, which neither engine has."""

from transformers import PretrainedConfig


class WrenConfig(PretrainedConfig):
    model_type = "wren"

    def __init__(
        self,
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=10000.0,
        embedding_gain=3.0,
        attention_gain=0.125,
        logit_gain=0.5,
        tie_word_embeddings=False,
        **others,
    ):
        self.vocab_size, self.max_position_embeddings = vocab_size, max_position_embeddings
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_attention_heads, self.num_key_value_heads = num_attention_heads, num_key_value_heads
        self.num_hidden_layers, self.rms_norm_eps = num_hidden_layers, rms_norm_eps
        self.rope_theta, self.logit_gain = rope_theta, logit_gain
        self.embedding_gain, self.attention_gain = embedding_gain, attention_gain
        super().__init__(tie_word_embeddings=tie_word_embeddings, **others)
