"""A call of one of `LLM`'s methods, read as a request for each prompt and a trace for each output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.cases.files.settings import DRAWING, Sampling
from harness.core.errors import InputError
from harness.core.request import Request
from harness.core.trace import Logprobs, Trace
from harness.families import Family
from harness.media import MEDIA
from harness.vllm_compat.prompts import as_input, as_request, beyond_request
from harness.vllm_compat.proxy import Made

_CHAT = ("chat_template", "add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs")
_IN_REQUEST = ("max_tokens", "stop", "stop_token_ids", "skip_special_tokens")
_NO_SAY = {*DRAWING, "n", "logprobs", "prompt_logprobs", "flat_logprobs", "detokenize", "output_kind"}
_NO_SAY |= {"output_text_buffer_length", "skip_reading_prefix_cache", "skip_clone"}
"""The sampling parameters that leave a greedy output's tokens as they are."""
_READ = {
    "prompts",
    "messages",
    "sampling_params",
    "use_tqdm",
    "priority",
    "mm_processor_kwargs",
    "lora_request",
}


class Unchecked(Exception):
    """An output cannot be checked. The message names it, and completes "Not checked: ..."."""


@dataclass(frozen=True)
class Call:
    method: str
    arguments: Sequence[Any]
    keywords: dict[str, Any]

    @property
    def generates(self) -> bool:
        return self.method in ("generate", "chat")

    @cached_property
    def prompts(self) -> list[Any]:
        """For `chat`, each is a conversation. Pairs to be scored are not listed."""
        given = self._argument(0, "messages" if self.method == "chat" else "prompts")
        if given is None or self.method == "score":
            return []
        if not isinstance(given, list | tuple):
            return [given]
        is_one = given and isinstance(given[0], Mapping if self.method == "chat" else int)
        return [given] if is_one else list(given)

    @cached_property
    def sampling(self) -> list[dict[str, Any]]:
        """For each prompt, the sampling parameters that depart from vLLM's defaults."""
        given = self._argument(1, "sampling_params") if self.generates else None
        return [_departures(one) for one in self._each(given)]

    @property
    def leaves_state(self) -> bool:
        draws = self.generates and any(not _is_greedy(s) and s.get("seed") is None for s in self.sampling)
        return draws or self.keywords.get("lora_request") is not None

    def adapter(self, number: int) -> str | None:
        """The folder or the name of a prompt's adapter."""
        request = self._each(self.keywords.get("lora_request"))[number]
        return request and str(request.lora_path)

    def request(self, number: int, family: Family, folder: Path) -> Request:
        """Raises Unchecked if the reference cannot be asked the same."""
        prompt, sampling = self.prompts[number], self.sampling[number]
        if not _is_greedy(sampling):
            raise Unchecked("sampled outputs")
        known = {*_READ, *(_CHAT if self.method == "chat" else ())}
        unknown = [name for name, value in self.keywords.items() if name not in known and value is not None]
        unknown += sorted(sampling.keys() - {*_IN_REQUEST, *_NO_SAY, *Sampling.model_fields})
        unknown += ["structured_outputs"] if "structured_outputs" in sampling else []
        if unknown or len(self.arguments) > 2:
            raise Unchecked(f"outputs of a call with {unknown[0] if unknown else 'further arguments'}")
        rule = {k: v for k, v in sampling.items() if k in Sampling.model_fields and k not in DRAWING}
        if not sampling.get("skip_special_tokens", True):
            rule.setdefault("spaces_between_special_tokens", True)
        if "logit_bias" in rule:
            rule["logit_bias"] = {str(token): bias for token, bias in rule["logit_bias"].items()}
        given = {name: sampling[name] for name in _IN_REQUEST if sampling.get(name) is not None}
        given.setdefault("max_tokens", 16)
        given |= {"sampling": rule, "num_logprobs": max(sampling.get("logprobs") or 0, 0)}
        given["processor_args"] = dict(self.keywords.get("mm_processor_kwargs") or {})
        try:
            if self.method == "chat":
                return self._chat(prompt, folder, given)
            return _plain(prompt, family, folder, given)
        except InputError as error:
            raise Unchecked(f"outputs whose media could not be kept ({error})") from None

    def _chat(
        self, conversation: Sequence[Mapping[str, Any]], folder: Path, given: dict[str, Any]
    ) -> Request:
        messages, images = [], []
        for message in conversation:
            content = message.get("content") or []
            parts = []
            for part in [content] if isinstance(content, str) else content:
                if isinstance(part, str) or part.get("type") == "text":
                    parts.append({"type": "text", "text": part if isinstance(part, str) else part["text"]})
                elif "image_pil" in part:
                    parts.append({"type": "image"})
                    images.append(str(MEDIA["image"].store(part["image_pil"], folder, True)))
                else:
                    raise Unchecked(f"outputs of a chat with a part of the type {part.get('type')}")
            messages.append({**message, "content": parts})
        chat = {name: self.keywords[name] for name in _CHAT if self.keywords.get(name) is not None}
        return Request.of(messages=messages, images=images, chat=chat, **given)

    def _argument(self, position: int, name: str) -> Any:
        return self.arguments[position] if position < len(self.arguments) else self.keywords.get(name)

    def _each(self, given: Any) -> list[Any]:
        return list(given) if isinstance(given, list | tuple) else [given] * len(self.prompts)


def as_trace(output: Any, has_text: bool) -> Trace:
    [completion] = output.outputs
    stop = completion.finish_reason
    if stop == "stop":
        stop = "stop string" if isinstance(completion.stop_reason, str) else "end token"
    elif stop != "length":
        raise Unchecked(f"outputs that ended with the reason {stop!r}")
    rows = [{token: entry.logprob for token, entry in row.items()} for row in completion.logprobs or ()]
    trace = Trace(list(output.prompt_token_ids), output_ids=list(completion.token_ids), stop=stop)
    text = completion.text if has_text else None
    return replace(trace, logprobs=Logprobs.from_rows(rows), stop_at=len(trace.output_ids), text=text)


def _plain(prompt: Any, family: Family, folder: Path, given: dict[str, Any]) -> Request:
    one = as_input(prompt)
    given["processor_args"] |= one.pop("mm_processor_kwargs", None) or {}
    for name in ("multi_modal_uuids", "cache_salt"):  # They say only what the caches may share.
        one.pop(name, None)
    if beyond := beyond_request(one):
        raise Unchecked(f"outputs of a prompt with {beyond}")
    return as_request(one, family, folder, True, **given)


def _is_greedy(sampling: Mapping[str, Any]) -> bool:
    return sampling.get("temperature", 1.0) < 1e-5


def _departures(parameters: Any) -> dict[str, Any]:
    if isinstance(parameters, Made):
        values, defaults = parameters.keywords, {"spaces_between_special_tokens": True}
    else:
        usual = type(parameters)()
        names = [name for name in getattr(parameters, "__struct_fields__", ()) if name[0] != "_"]
        values, defaults = ({name: getattr(one, name) for name in names} for one in (parameters, usual))
    return {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}
