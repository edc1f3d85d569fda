"""What to run: assets, size factors, suites and users' case files."""
