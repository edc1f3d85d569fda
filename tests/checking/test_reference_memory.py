"""When the reference is read a layer at a time, and what is said when it cannot be."""

import numpy as np
import pytest
from made_up_checkpoints import write_checkpoint
from safetensors.numpy import save_file

from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.options import Options


@pytest.fixture
def plan(tmp_path):
    def make(config=(), **options):
        model = write_checkpoint(tmp_path / "model", {"model_type": "llama", **dict(config)})
        weights = {f"layer {n}": np.zeros(100_000, np.float32) for n in range(10)}
        save_file(weights, f"{model}/model.safetensors")
        return make_plan(Options(model, prompts=["Hi"], dtype="bfloat16", **options), tmp_path)

    return make


@pytest.mark.parametrize(
    ("size", "is_streamed"), [(None, False), ("1GB", False), ("5 mb", True), (500_000, True)]
)
def test_both_precisions_are_streamed_if_together_they_pass_the_limit(plan, size, is_streamed):
    made = plan(reference_memory=size)
    assert made.reference.dtype == "float32"
    assert made.reference.streamed == made.low_precision_reference.streamed == is_streamed


def test_by_default_it_is_streamed_if_too_little_is_free(plan, monkeypatch):
    monkeypatch.setattr("harness.engines.hf.fitting.free_memory", lambda: 1 << 20)
    assert plan().reference.streamed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference_memory": "lots"}, "200MB or 40GB"),
        ({"reference_memory": "40"}, "200MB or 40GB"),
        ({"reference_memory": "100KB"}, "One tensor"),
        (
            {"reference_memory": "1MB", "config": {"quantization_config": {"quant_method": "fp8"}}},
            "is quantised",
        ),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(plan, options, words):
    with pytest.raises(InputError, match=words):
        plan(**options)
