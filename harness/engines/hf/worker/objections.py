"""What Transformers would refuse about a side, found without loading its weights."""

from __future__ import annotations

from typing import Any

import torch

from harness.core.errors import InputError
from harness.engines.hf.worker.inputs import check_arguments
from harness.families.shared import loading


def objection(folder: str, trust_remote_code: bool, processor_args: dict[str, Any], generates: bool) -> str:
    """Empty if there is none. Any other trouble is left for the engine's start."""
    try:
        config, processor, _ = loading.load(folder, torch.float32, loading.Asked(trust_remote_code, False))
        check_arguments(processor, processor_args)
        if generates:
            loading.model_class(config, trust_remote_code)
    except InputError as error:
        return str(error)
    return ""
