"""What the workers of both engines share: reading a model's structure, activations and settings."""
