"""Who runs it: engines as the checking process sees them, their workers and their environments."""
