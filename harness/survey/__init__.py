"""Many architectures, each an ordinary check of its tiny checkpoint."""
