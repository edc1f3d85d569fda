"""Llama, which needs nothing special. It is here for its tiny checkpoint."""

from harness.families.base import Family


class Llama(Family):
    name = "llama"
    model_types = ("llama",)
    tiny_writer = "harness.tiny.shared.text:write_llama"
