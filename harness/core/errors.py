"""The two ways in which a check fails to reach a verdict. A message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.core.secrets import hide


class _WithoutSecrets(Exception):
    """A message may repeat a name or a path that the user gave, and that may be a URL with a password."""

    def __init__(self, *words: object) -> None:
        super().__init__(*(hide(each, ()) if isinstance(each, str) else each for each in words))


class InputError(_WithoutSecrets, ValueError):
    """Bad input or usage. The command exits with 2."""


class UnknownArgument(InputError, TypeError):
    """It is also what an engine's own class would raise, which a test with a runner may expect."""


class EngineError(_WithoutSecrets, RuntimeError):
    """An engine could not run. The command exits with 3."""


def needs_trust(model: str) -> InputError:
    return InputError(
        f"{model} runs only with the Python code that it brings. Read that code, then pass "
        "--trust-remote-code."
    )


def out_of_memory(what: str) -> EngineError:
    return EngineError(f"{what} does not fit in the memory that is free. Free some, or give a smaller input.")


@contextmanager
def loaded(point: Any) -> Iterator[Any]:
    """What an entry point names. Any error in loading it, or in the block that checks it, is bad input."""
    try:
        yield point.load()
    except Exception as error:
        raise InputError(
            f"The entry point {point.name} = {point.value} in {point.group} cannot be loaded "
            f"({type(error).__name__}: {error}). Repair or uninstall its package."
        ) from error


def describe_failure(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error}. Free some disk space, or set TMPDIR to a folder that has some."
    return str(out_of_memory("The run") if isinstance(error, MemoryError) else error)


def changed_under_run(path: str) -> str:
    return (
        f"{path} changed while the check ran, so its results may be of two versions, and none was kept. Run "
        "it again once nothing is writing there."
    )
