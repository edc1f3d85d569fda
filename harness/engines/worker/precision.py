"""float32 that is really float32, and a measure of how much its rounding matters to a model."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from harness.core.rope import drift_left_out

FLOAT32_STEP = 2.0**-23
TF32_OFF = {
    "NVIDIA_TF32_OVERRIDE": "0",  # cuDNN and cuBLAS
    "TRITON_F32_DEFAULT": "ieee",
    "VLLM_FLOAT32_MATMUL_PRECISION": "highest",
}


def turn_off_tf32() -> str:
    """For a whole engine, before it starts its ranks and captures its graphs. Says what is in force.

    A user who sets one of these variables otherwise wants TF32 checked, so then nothing is changed.
    """
    if own := [f"{k}={os.environ[k]}" for k, off in TF32_OFF.items() if os.environ.get(k, off) != off]:
        return f"left on, as asked by {' and '.join(own)}"
    os.environ.update(TF32_OFF)
    # Parts of torch fail on reading this older switch once the newer ones have been set, but not the reverse.
    torch.backends.cudnn.allow_tf32 = False
    return "off"


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32, which keeps only 10 bits and is the default for convolutions on a GPU."""
    backends = torch.backends
    switches: list[tuple[Any, str, Any]]
    if hasattr(backends.cuda.matmul, "fp32_precision"):
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        owners += [backends.mkldnn.matmul, backends.mkldnn.conv]
        switches = [(owner, "fp32_precision", "ieee") for owner in owners]
    else:
        switches = [(backends.cuda.matmul, "allow_tf32", False), (backends.cudnn, "allow_tf32", False)]
    with ExitStack() as undo:
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def perturbing(model: Any, whole_drift: bool = False) -> Iterator[None]:
    """Move the result of every weighted module, and each rope frequency, by about one float32 step.

    That is what another order of summation does. How far the logprobs then move is this model's own
    float32 noise, with its depth and its sensitivity in it, and no float64 copy has to fit in memory.

    In a long text the frequencies move by less, as `harness.core.rope` explains, unless `whole_drift` is set.
    """
    generator = torch.Generator().manual_seed(0)
    steps = torch.randn(1 << 20, generator=generator) * FLOAT32_STEP

    def perturb(values: Any) -> Any:
        start = int(torch.randint(1 << 19, (), generator=generator))
        noise = steps[start:].to(values.device)
        noise = noise[: values.numel()].repeat(values.numel() // len(noise) + 1)[: values.numel()]
        return values + noise.view(values.shape).mul_(values)

    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        return perturb(output) if getattr(output, "dtype", None) == torch.float32 else output

    def drift(module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        """A rope may choose its frequencies as it runs, so it runs again, without the code that chooses."""
        with ExitStack() as undo:
            for name, exact in _frequencies(module).items():
                undo.callback(setattr, module, name, exact)
                setattr(
                    module, name, exact + exact * steps[: exact.numel()].view(exact.shape).to(exact.device)
                )
            moved = inspect.unwrap(type(module).forward)(module, *args, **kwargs)
        positions = kwargs.get("position_ids", args[1] if len(args) > 1 else None)
        length = int(positions.max()) + 1 if isinstance(positions, torch.Tensor) else 1
        return _partly(output, moved, 1.0 if whole_drift else 1 / drift_left_out(length))

    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(getattr(module, "weight", None), torch.Tensor):
                undo.callback(module.register_forward_hook(hook).remove)
            if _frequencies(module):
                undo.callback(module.register_forward_hook(drift, with_kwargs=True).remove)
        yield


def _frequencies(module: Any) -> dict[str, Any]:
    """A model with several kinds of layer has a set for each, such as `sliding_attention_inv_freq`."""
    held = {**vars(module), **dict(module.named_buffers(recurse=False))}
    return {name: v for name, v in held.items() if name.endswith("inv_freq") and isinstance(v, torch.Tensor)}


def _partly(exact: Any, moved: Any, share: float) -> Any:
    """A frequency cannot move by less than one step, but the cosines and sines that it gives can."""
    if type(exact) in (tuple, list):
        return type(exact)(_partly(one, other, share) for one, other in zip(exact, moved, strict=True))
    is_real = isinstance(exact, torch.Tensor) and (exact.is_floating_point() or exact.is_complex())
    return exact + share * (moved - exact) if is_real else exact


@contextmanager
def dithering(model: Any) -> Iterator[None]:
    """Round a 16-bit model's embeddings afresh in each run, and so every value that follows from them.

    A large logit lies on so coarse a grid that every run could end on the same point, which may by chance be
    the exact one. So a classifier's last rounding is replaced by a random error of the same size.
    """
    generator, step = torch.Generator().manual_seed(0), torch.finfo(model.dtype).eps / 4

    def moved(values: Any) -> Any:
        return values.float() * (1 + step * torch.randn(values.shape, generator=generator).to(values.device))

    def scores(layer: Any, inputs: Any, _output: Any) -> Any:
        bias = None if layer.bias is None else layer.bias.float()
        return moved(torch.nn.functional.linear(inputs[0].float(), layer.weight.float(), bias))

    with ExitStack() as undo:
        embeddings = model.get_input_embeddings()
        undo.enter_context(embeddings.register_forward_hook(lambda _m, _a, out: moved(out).to(out.dtype)))
        last = [layer for layer in model.modules() if type(layer) is torch.nn.Linear][-1:]
        if last and last[0].out_features == model.config.num_labels and last[0].weight.is_floating_point():
            undo.enter_context(last[0].register_forward_hook(scores))
        yield
