"""What Transformers' config classes say about a model type."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import transformers

from harness.checkpoints.outdated import VERSION_4, advice
from harness.core.errors import InputError

Config = dict[str, Any]
"""The content of a config.json."""


class Brought(NamedTuple):
    """A checkpoint's own classes, which take the place of those in Transformers."""

    config: Any = None
    model: Any = None


BROUGHT: ContextVar[Brought | None] = ContextVar("brought", default=None)


def config_class(model_type: str) -> Any:
    if (brought := BROUGHT.get()) and brought.config:
        return brought.config
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"Transformers {transformers.__version__} has no model type {model_type!r}, and the checkpoint "
            "brings no code for it. Use a Transformers that has the type."
        )
    return transformers.CONFIG_MAPPING[model_type]


def declared(model_type: str) -> Config:
    """The class's own fields with their defaults. One that it derives from others is None."""
    common = inspect.signature(transformers.PretrainedConfig.__init__).parameters
    fields = inspect.signature(config_class(model_type).__init__).parameters.values()
    plain = (type(None), bool, int, float, str, list, tuple, dict)
    return {
        field.name: copy.deepcopy(field.default)
        for field in fields
        if isinstance(field.default, plain)
        and (field.name not in common or field.name == "tie_word_embeddings")
    }


def resolve(config: Mapping[str, Any]) -> Any:
    """The config as Transformers reads it, with all that it derives."""
    model_type = config["model_type"]
    with blaming(f"read this {model_type} config"):
        return config_class(model_type).from_dict(copy.deepcopy(dict(config)))


@contextmanager
def blaming(action: str) -> Iterator[None]:
    """Keep Transformers' advice off the terminal, and turn its failure into one that says what was tried."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        words = " ".join(str(error).split())[:300]
        cause = f"Transformers {transformers.__version__} cannot {action} ({type(error).__name__}: {words})."
        remedy = f"shrink it where transformers=={VERSION_4} is installed, and check it with --reference hf@"
        raise InputError(f"{cause} {advice(error, remedy + VERSION_4)}".rstrip()) from error
    finally:
        logging.set_verbosity(verbosity)
