"""A running vLLM server as an engine."""
