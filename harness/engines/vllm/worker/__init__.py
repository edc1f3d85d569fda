"""What runs inside vLLM's process. Nothing else imports vLLM, or depends on its version."""
