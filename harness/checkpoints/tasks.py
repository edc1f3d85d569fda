"""What a checkpoint is for: generating, or one of the pooling tasks. It is read from the files alone."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError

_GENERATING_MODELS = ("LMHeadModel", "ChatModel", "ChatGLMModel")
_LIBRARY = "sentence_transformers."
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")
"""These count positions from one past the pad token's id."""


def engine_task(checkpoint: Checkpoint, asked: str = "auto", engine_args: Mapping[str, Any] = {}) -> str:
    """What an engine is started for. That is never `score`, which an embedder or a classifier also serves."""
    if asked not in ("auto", "score"):
        return asked
    pooler = engine_args.get("pooler_config")
    if isinstance(pooler, Mapping) and pooler.get("task"):
        return str(pooler["task"]).replace("_", "-")
    if engine_args.get("runner") == "generate":
        return "generate"
    own, convert = PoolingModel(checkpoint).task, engine_args.get("convert")
    if own != "generate":
        return own
    if convert in ("embed", "classify"):
        return str(convert)
    return "embed" if asked == "score" or engine_args.get("runner") == "pooling" else own


@dataclass(frozen=True)
class PoolingModel:
    """What a checkpoint's files say about how it pools."""

    checkpoint: Checkpoint

    @property
    def architecture(self) -> str:
        return str(next(iter(self.checkpoint.config.get("architectures") or ()), ""))

    @cached_property
    def task(self) -> str:
        name, config = self.architecture, self.checkpoint.config
        if self.library_class:
            return "classify" if self.library_class == "CrossEncoder" else "embed"
        if name.endswith(("ForSequenceClassification", "ForRanking")):
            return "classify"
        if name.endswith(("ForTokenClassification", "RewardModel")) or self.predicts_words:
            return "token-classify"
        generates = (
            name.endswith(_GENERATING_MODELS)
            or config.get("is_encoder_decoder")
            or self.checkpoint.generation_config
            or any("LM" in key for key in config.get("auto_map") or ())
        )
        return "embed" if name.endswith(("Model", "ForMaskedLM")) and not generates else "generate"

    @property
    def predicts_words(self) -> bool:
        """vLLM runs BERT's masked language model with its head, and RoBERTa's as an embedder."""
        return self.architecture == "BertForMaskedLM"

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self.checkpoint.read("config_sentence_transformers.json")

    @cached_property
    def library_class(self) -> str | None:
        """The class of sentence-transformers that saved it, if one did."""
        path, config = self.checkpoint.folder / "modules.json", self.checkpoint.config
        if not path.is_file():
            marks = {"sentence_transformers", "sbert_ce_default_activation_function"} & config.keys()
            return "CrossEncoder" if marks and self.architecture.endswith("Classification") else None
        try:
            folders = [module["path"] for module in json.loads(path.read_bytes()) if _has_files(module)]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not a list of modules ({error!r}). Repair or replace it.") from None
        for folder in folders:
            if not (path.parent / folder / "config.json").is_file():
                raise InputError(f"{path} names {folder}, and {folder}/config.json is missing. Copy it too.")
        return str(self._settings.get("model_type") or "SentenceTransformer")

    @property
    def brings_modules(self) -> bool:
        """Whether one of its modules is code of its own, and no part of sentence-transformers."""
        path = self.checkpoint.folder / "modules.json"
        modules = json.loads(path.read_bytes()) if self.library_class and path.is_file() else []
        return any("." in (kind := str(m.get("type"))) and not kind.startswith(_LIBRARY) for m in modules)

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that sentence-transformers puts before an input, by name."""
        given = self._settings.get("prompts") if self.library_class else None
        return {str(name): str(text or "") for name, text in (given or {}).items()}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self._settings.get("default_prompt_name") or "", "")

    @property
    def labels(self) -> list[str]:
        config = self.checkpoint.config
        if self.library_class == "CrossEncoder" and not self.architecture.endswith("Classification"):
            return ["score"]
        names = config.get("id2label") or {}
        count = len(names) or config.get("num_labels") or 2
        return [str(names.get(str(at), f"LABEL_{at}")) for at in range(count)]

    @property
    def activation(self) -> str:
        """What makes scores of a classifier's logits: `softmax`, `sigmoid`, or the name of a torch module."""
        config, is_single = self.checkpoint.config, len(self.labels) == 1 and not self.predicts_words
        if self.library_class == "CrossEncoder":
            named = (
                self._settings.get("activation_fn")
                or (config.get("sentence_transformers") or {}).get("activation_fn")
                or config.get("sbert_ce_default_activation_function")
            )
            return str(named or ("sigmoid" if is_single else "identity")).rpartition(".")[2].lower()
        if config.get("problem_type") == "regression":
            return "identity"
        is_apart = is_single or config.get("problem_type") == "multi_label_classification"
        return "sigmoid" if is_apart else "softmax"

    @property
    def is_encoder(self) -> bool:
        """Whether it is of BERT's kind, where a decoder that embeds is of GPT's."""
        config = self.checkpoint.config
        kind = str(config.get("model_type"))
        is_like_bert = "bert" in kind or kind in ("mpnet", "gte") or "type_vocab_size" in config
        return is_like_bert and not config.get("is_decoder")

    @property
    def positions(self) -> int | None:
        """The most tokens that the model can take."""
        config, stated = self.checkpoint.config, self.checkpoint.context
        is_offset = str(config.get("model_type")).endswith(_OFFSET_POSITIONS)
        return stated and stated - is_offset * (1 + config.get("pad_token_id", 1))

    @property
    def length_limit(self) -> int | None:
        """The number of tokens that longer text is cut to."""
        by_library = self.library_class and self.checkpoint.read("sentence_bert_config.json")
        by_tokenizer = (self.library_class or self.is_encoder) and self.checkpoint.read(
            "tokenizer_config.json"
        )
        stated = (by_library or {}).get("max_seq_length") or (by_tokenizer or {}).get("model_max_length")
        limits = [limit for limit in (stated, self.positions) if isinstance(limit, int) and 0 < limit < 2**31]
        return min(limits, default=None)


def _has_files(module: Mapping[str, Any]) -> bool:
    return bool(module["path"]) and module["type"].endswith(("Pooling", "Dense"))
