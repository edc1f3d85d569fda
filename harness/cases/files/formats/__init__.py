"""Rows in the forms of public datasets, other routes and logs, each rewritten as an ordinary row."""
