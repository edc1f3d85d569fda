"""The plain data that every other package speaks in. Nothing here imports from the rest of `harness`."""
