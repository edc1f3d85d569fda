"""Differences that have been seen before, and how to recognise them."""
