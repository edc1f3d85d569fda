"""What the command, pytest and Python ask for, from start to end: a check, a recording, a watch."""
