"""From activations to the first module that differs."""
