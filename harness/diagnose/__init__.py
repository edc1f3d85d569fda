"""Looks into a difference after the verdict: what it depends on, where it lies, and how to see it again."""
