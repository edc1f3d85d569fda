"""The `model` stage block by block. See docs/verdict.md."""
