"""The few cases that a built-in suite gains for one model, or for what differs between two checkpoints."""
