"""Models that turn an input into a vector or into scores."""
