"""`vllm-parity bisect`: the release of an engine in which a fault came or went."""
