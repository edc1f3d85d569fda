"""Token ids and logprobs that an RL run has stored."""
