"""The pytest plugin. pytest loads `hooks`, which imports the other modules only when they are needed."""
