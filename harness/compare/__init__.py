"""Pure functions from traces to findings. NumPy only."""
