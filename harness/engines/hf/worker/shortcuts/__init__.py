"""Ways to score with less work: towers that run early, batches, and shared prefixes."""
