"""Loaders for checkpoints that Transformers cannot read by itself.

Workers import these, perhaps under another interpreter, so they need only what an engine brings.
"""
