"""What differs between two sides' versions, configs and processors."""
