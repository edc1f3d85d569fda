"""What a check is asked to do. Every pytest run imports this package, so keep it light."""

from harness.core.options.declared import FLAGS, GATES, USES
from harness.core.options.settled import (
    BLANK_PROMPT,
    Options,
    given_options,
    overridden,
    refuse_inapplicable,
    retyped,
)
from harness.core.options.uses import KINDS

__all__ = [
    "BLANK_PROMPT", "FLAGS", "GATES", "KINDS", "USES", "Options", "given_options", "overridden",
    "refuse_inapplicable", "retyped",
]  # fmt: skip
