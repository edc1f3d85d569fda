"""Users' case files."""
