"""A model's files: finding them on disk or on the Hub, and what they say. No engine is imported."""
