"""One check, from options to a result: `plan`, then `execute`, then `judge`. `run` calls them in turn.

The package is not called `check`, since that would hide the function `harness.check`.
"""
