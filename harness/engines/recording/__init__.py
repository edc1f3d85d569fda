"""What an engine did, kept in a file, as an engine."""
