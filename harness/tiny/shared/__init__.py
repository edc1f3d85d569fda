"""What all tiny checkpoints are made of."""
