"""`--repro`: shrinks a difference, and writes a script that shows it with only vLLM and Transformers."""
