"""Stepping vLLM's scheduler, and counting what it did."""
