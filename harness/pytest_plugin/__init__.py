"""The pytest plugin. pytest loads `hooks`, which imports the heavy modules only when they are needed."""
