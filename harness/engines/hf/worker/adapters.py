"""PEFT adapters on the reference's model, one at a time."""

from __future__ import annotations

import inspect
import re
from typing import Any

from packaging.version import Version

from harness.core.errors import InputError
from harness.core.request import Request
from harness.core.system.extras import EXTRAS, require_extra
from harness.families.shared.loading import read_json

_LOW_RANK = re.compile(r"\.lora_(embedding_)?[AB](\.weight)?$")
_EMBEDDINGS = re.compile(r"(embed_tokens|wte|embed_in)\.(base_layer\.)?weight$")


def by_adapter(requests: list[Request]) -> list[tuple[int, Request]]:
    """The requests with their indices, in an order that changes the adapter as seldom as can be."""
    return sorted(enumerate(requests), key=lambda item: str(item[1].adapter_files))


class Adapters:
    """Each adapter meets a base model that no other has touched, as it does for its users."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._current: dict[str, str] | None = None
        self._wrapper: Any = None
        self._is_removable = True

    def switch(self, adapter: dict[str, str] | None) -> None:
        """Make the backend's model the base model with this adapter, or with none."""
        if adapter == self._current:
            return
        if self._is_removable and self._wrapper is not None:
            self._wrapper.unload()
        self._wrapper = None
        if not self._is_removable:
            self._backend.reload_model()
        self._current, self._is_removable = {}, adapter is None  # In case it fails half way.
        if adapter is not None:
            self._attach(self._backend.model, adapter["folder"])
        self._current = adapter

    def _attach(self, model: Any, folder: str) -> None:
        """PEFT changes the model in place, so it is still called as it was."""
        require_extra("lora", "An adapter")
        import peft

        EXTRAS["lora"].require(
            "An adapter", peft.__version__
        )  # A checkout may have no record of its version.
        weights = peft.load_peft_weights(folder, device="cpu")
        rows = max((len(value) for name, value in weights.items() if _EMBEDDINGS.search(name)), default=0)
        if rows and rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows, mean_resizing=False)  # It was trained with added tokens.
        # Left to itself, PEFT passes over tensors that fit no module, and computes a 16-bit adapter in 32.
        options: dict[str, Any] = {"autocast_adapter_dtype": False, "strict_adapter_check": "error"}
        if "strict_adapter_check" not in inspect.signature(peft.PeftModel.from_pretrained).parameters:
            raise InputError(
                f"peft {peft.__version__} cannot be told to refuse an adapter's tensors that fit no module. "
                f"Install one that can: pip install peft=={EXTRAS['lora'].oldest}"
            )
        try:
            self._wrapper = peft.PeftModel.from_pretrained(model, folder, **options).eval()
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"PEFT cannot put the adapter in {folder} on this model. Is that the adapter's base? "
                f"PEFT says: {' '.join(str(error).split())[:400]}"
            ) from None
        config = self._wrapper.active_peft_config
        _refuse_dropped_settings(folder, config, peft.__version__)
        # Some initialisations, such as PiSSA, rewrite the base weights each time that they are loaded.
        keeps_base = getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
        is_plain = keeps_base and not getattr(config, "layer_replication", None)
        self._is_removable = is_plain and all(map(_LOW_RANK.search, weights))


def _refuse_dropped_settings(folder: str, config: Any, installed: str) -> None:
    """PEFT only warns of settings that a later PEFT saved, and runs the adapter as if it had none of them."""
    saved = read_json(folder, "adapter_config.json")
    dropped = [name for name, value in saved.items() if value and not hasattr(config, name)]
    writer = re.match(r"\d+(\.\d+)*", str(saved.get("peft_version")))
    if dropped and writer and Version(writer[0]).release > Version(installed).release:
        raise InputError(
            f"The adapter in {folder} sets {', '.join(dropped)}, which peft {installed} would ignore. "
            f"Upgrade it: pip install 'peft>={writer[0]}'"
        )
