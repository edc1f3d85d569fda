"""What runs beside the model on each of vLLM's ranks, to see what reaches it. It changes no value."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np

from harness.core.trace import save_array
from harness.engines.vllm.worker import model as vllm_model
from harness.engines.worker.focus import recorder_for
from harness.engines.worker.tensors import media_tensors, to_array, watch_codes


class MediaProbe:
    """Keeps the tensors that the encoder is called with, under the cache key of the item they belong to."""

    def __init__(self, worker: Any, normalisation: dict[str, Any] | None) -> None:
        self.spool: str | None = None
        self.seen: dict[str, dict[str, Any]] = {}
        self._normalisation = normalisation
        self._waiting: deque[tuple[str, list[Any]]] = deque()
        self._codes: list[list[int]] = []
        if (queue := vllm_model.encoder_queue(worker)) is None:
            return
        model = vllm_model.model_of(worker)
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


def install(worker: Any, normalisation: dict[str, Any] | None) -> dict[str, Any] | None:
    """Gives the normalisation that is in force: the model's own if it has one."""
    normalisation = vllm_model.own_normalisation(vllm_model.model_of(worker)) or normalisation
    worker.parity_media = MediaProbe(worker, normalisation)
    return normalisation


def drain(worker: Any, spool: str | None) -> dict[str, dict[str, Any]]:
    """What was seen since the last call. From now on, tensors are kept in `spool`, or not at all."""
    probe = worker.parity_media
    seen, probe.seen, probe.spool = probe.seen, {}, spool
    return seen


def begin_capture(worker: Any, name: str, point: str) -> None:
    if vllm_model.frozen_modules(vllm_model.model_of(worker)):
        raise ValueError("hooks see nothing inside a compiled model. Give it enforce_eager=true")
    recorder, undo = recorder_for(vllm_model.model_of(worker), point), ExitStack()
    undo.enter_context(
        vllm_model.watch_rows(worker, lambda rows: recorder.keep_rows(rows.get(name, slice(0, 0))))
    )
    worker.parity_capture = recorder, undo


def end_capture(worker: Any, spool: str) -> dict[str, Any]:
    recorder, undo = worker.__dict__.pop("parity_capture")
    undo.close()
    return recorder.finish(spool)


def apply_function(worker: Any, pickled: bytes, search_path: list[str]) -> Any:
    import cloudpickle

    sys.path += [folder for folder in search_path if folder not in sys.path]
    model = vllm_model.model_of(worker)
    frozen = vllm_model.frozen_modules(model)
    before = {name: _python_state(module) for name, module in frozen.items()}
    result = cloudpickle.loads(pickled)(model)
    for name, state in before.items():
        now = _python_state(frozen[name])
        if any(now.get(key) is not value for key, value in state.items()) or now.keys() - state.keys():
            raise ValueError(
                f"apply_model changed {name or 'the model'}, but this engine is compiled or replays CUDA "
                "graphs, so the change might never run. Open the runner with enforce_eager=True"
            )
    return result


def _python_state(module: Any) -> dict[Any, Any]:
    """Its attributes, hooks, children and tensors, by identity. A write into a tensor does take effect."""
    state: dict[Any, Any] = {"code": type(module).forward}
    for owner in (module, getattr(module, "impl", module)):
        for name, value in vars(owner).items():
            inner = value if isinstance(value, dict) else {None: value}
            state |= {(id(owner), name, key): item for key, item in inner.items()}
    return state
