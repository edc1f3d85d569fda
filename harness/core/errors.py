"""The two ways in which a check fails to reach a verdict. A message names the cause and the remedy."""


class InputError(ValueError):
    """Bad input or usage. The command exits with 2."""


class EngineError(RuntimeError):
    """An engine could not run. The command exits with 3."""
