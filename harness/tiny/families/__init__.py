"""The tiny checkpoints of the built-in families."""
