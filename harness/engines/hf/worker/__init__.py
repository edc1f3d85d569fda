"""What runs inside the process of Transformers."""
