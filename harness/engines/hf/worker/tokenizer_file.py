"""The checkpoint's own tokenizer.json, as a second opinion on the tokenizer that Transformers loaded.

Transformers 5 may build a tokenizer class's own pipeline in place of the file's. vLLM loads its tokenizer
through Transformers, so both sides are then wrong alike.
"""

from __future__ import annotations

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers.models.auto import tokenization_auto

from harness.engines.worker.text import decode_output
from harness.families.shared.loading import read_json


class TokenizerFile:
    def __init__(self, folder: str, loaded: Any, hub_name: str) -> None:
        self._loaded, self._own = loaded, None
        path, config = Path(folder, "tokenizer.json"), read_json(folder, "tokenizer_config.json")
        if not path.is_file() or not hasattr(loaded, "backend_tokenizer"):
            return
        # Transformers keeps the file's pipeline for these when it is given their name, as users give it.
        exempt = getattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ())
        if any(fnmatch(hub_name.lower(), pattern) for pattern in exempt):
            return
        self._own = Tokenizer.from_file(str(path))
        self._own.no_padding()
        self._own.no_truncation()
        # The checkpoint's other files may add tokens, or say what goes around a text.
        for _, token in sorted(loaded.backend_tokenizer.get_added_tokens_decoder().items()):
            (self._own.add_special_tokens if token.special else self._own.add_tokens)([token])
        self._sets_ends = "add_bos_token" in config or "add_eos_token" in config

    def disputed_ids(self, text: str | None, with_ends: bool) -> list[list[int]] | None:
        if self._own is None or not text:
            return None
        with_ends = with_ends and not self._sets_ends
        loaded = list(self._loaded.encode(text, add_special_tokens=with_ends))
        own = self._own.encode(text, add_special_tokens=with_ends).ids
        return None if loaded == own else [loaded, own]

    def disputed_text(self, prompt_ids: list[int], ids: list[int], skip_special: bool) -> list[str] | None:
        if self._own is None:
            return None
        loaded, own = (decode_output(each, prompt_ids, ids, skip_special) for each in (self._loaded, self))
        return None if loaded == own else [loaded, own]

    def decode(self, ids: list[int], skip_special_tokens: bool, **_: Any) -> str:
        assert self._own is not None
        return self._own.decode(ids, skip_special_tokens)
