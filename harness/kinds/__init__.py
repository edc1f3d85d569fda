"""The kinds of check. Each has a folder with its cases, its jobs, its comparisons and its guards."""
