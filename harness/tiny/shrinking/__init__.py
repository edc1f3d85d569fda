"""Tiny checkpoints of any text architecture, made by rule from its config.

`defaults` turns a config class into a full-size config with its features on. `config` shrinks that, or a
real checkpoint's. `variants` turns on one more feature, and `weights` fills the model. What no rule can know
about an architecture is in `exceptions.toml`.
"""
