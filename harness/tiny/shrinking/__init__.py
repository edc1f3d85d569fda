"""Tiny checkpoints of any text architecture, made by rule from its config.

`defaults` turns a config class into a full-size config with its features on. `config` shrinks that, or a
real checkpoint's. `variants` turns on one more feature, and `weights` fills the model. What no rule can know
about an architecture is in `exceptions.toml`.
"""

from harness.tiny.shrinking.config import shrink_config
from harness.tiny.shrinking.defaults import default_config, text_model_types
from harness.tiny.shrinking.variants import variants_of
from harness.tiny.shrinking.weights import randomise
from harness.tiny.shrinking.write import write_from_checkpoint, write_from_type

__all__ = [
    "default_config",
    "randomise",
    "shrink_config",
    "text_model_types",
    "variants_of",
    "write_from_checkpoint",
    "write_from_type",
]
