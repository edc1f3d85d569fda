"""The runners and checks that tests written for vLLM's own harness expect."""
