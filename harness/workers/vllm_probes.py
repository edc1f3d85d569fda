"""What runs beside the model on each of vLLM's ranks, to see what reaches it. It changes no value."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np

from harness.core.trace import save_array
from harness.workers import activations, vllm_api
from harness.workers.tensors import media_tensors, to_array, watch_codes


class MediaProbe:
    """Keeps the tensors that the encoder is called with, under the cache key of the item they belong to."""

    def __init__(self, worker: Any, normalisation: dict[str, Any] | None) -> None:
        self.spool: str | None = None
        self.seen: dict[str, dict[str, Any]] = {}
        self._normalisation = normalisation
        self._waiting: deque[tuple[str, list[Any]]] = deque()
        self._codes: list[list[int]] = []
        if (queue := vllm_api.encoder_queue(worker)) is None:
            return
        model = vllm_api.model_of(worker)
        listing, embed = getattr(*queue), model.embed_multimodal
        watch_codes(model, self._codes)

        def listed(*args: Any, **kwargs: Any) -> Any:
            found = listing(*args, **kwargs)
            shapes = ([t.shape for t in media_tensors(item.get_data())] for _, item in found[1])
            self._waiting = deque(zip(found[0], shapes, strict=True))
            return found

        def embedded(*args: Any, **kwargs: Any) -> Any:
            self._codes.clear()
            items = self._keep(media_tensors(kwargs)) if self.spool else []
            output = embed(*args, **kwargs)
            if len(self._codes) == len(items):
                for item, codes in zip(items, self._codes, strict=True):
                    item["codes"] = codes
            return output

        setattr(*queue, listed)
        model.embed_multimodal = embedded

    def _keep(self, tensors: list[Any]) -> list[dict[str, Any]]:
        """Cut a batch back into its items. If that does not come out even, the front end's view stands."""
        arrays = [to_array(tensor, self._normalisation).ravel() for tensor in tensors]
        values = np.concatenate(arrays) if arrays else np.zeros(0)
        pieces, start = [], 0
        while start < len(values) and self._waiting:
            key, shapes = self._waiting.popleft()
            ends = start + np.cumsum([0, *(int(np.prod(shape)) for shape in shapes)])
            pieces.append((key, list(zip(shapes, ends, ends[1:], strict=False))))
            start = int(ends[-1])
        if start != len(values) or self.spool is None:
            self._waiting.clear()
            return []
        items = []
        for key, parts in pieces:
            files = [save_array(self.spool, values[begin:end].reshape(shape)) for shape, begin, end in parts]
            items.append(self.seen.setdefault(key, {}))
            items[-1].update(pixels=files, reached_model=True)
        return items


def install(worker: Any, normalisation: dict[str, Any] | None) -> None:
    worker.parity_media = MediaProbe(worker, normalisation)


def drain(worker: Any, spool: str | None) -> dict[str, dict[str, Any]]:
    """What was seen since the last call. From now on, tensors are kept in `spool`, or not at all."""
    probe = worker.parity_media
    seen, probe.seen, probe.spool = probe.seen, {}, spool
    return seen


def begin_capture(worker: Any, name: str) -> None:
    recorder, undo = activations.Recorder(vllm_api.model_of(worker)), ExitStack()
    undo.enter_context(vllm_api.watch_rows(worker, name, recorder.keep_rows))
    worker.parity_capture = recorder, undo


def end_capture(worker: Any, spool: str) -> dict[str, Any]:
    recorder, undo = worker.__dict__.pop("parity_capture")
    undo.close()
    return recorder.finish(spool)


def apply_function(worker: Any, pickled: bytes, search_path: list[str]) -> Any:
    import cloudpickle

    sys.path += [folder for folder in search_path if folder not in sys.path]
    return cloudpickle.loads(pickled)(vllm_api.model_of(worker))
