"""What only a model that generates is compared by."""
