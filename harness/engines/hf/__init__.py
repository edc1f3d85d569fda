"""Transformers as an engine. A worker imports this package, so this file imports nothing."""
