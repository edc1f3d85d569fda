"""Measurements of the product. Nothing in `harness` knows of them."""
