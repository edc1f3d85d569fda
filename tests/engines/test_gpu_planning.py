"""What is planned for GPUs, with nvidia-smi's answers made up and the sizes of real checkpoints."""

import json
import os
import sys
from pathlib import Path

import pytest
from made_up_gpus import without_nvml

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.options import Options
from harness.core.request import Request
from harness.engines.base import Side
from harness.engines.hf.engine import HfEngine
from harness.engines.hf.fitting import float32_fits
from harness.engines.local.capacity import GIB, Capacity
from harness.engines.sides import default_dtype
from harness.engines.vllm.engine import VllmEngine
from harness.families import family_for
from harness.runtime.environments import Environment
from harness.runtime.pool import Pool
from harness.runtime.process import worker_variables

QWEN_7B = {
    "model_type": "qwen2", "torch_dtype": "bfloat16", "hidden_size": 3584, "intermediate_size": 18944,
    "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064,
    "max_position_embeddings": 32768,
}  # fmt: skip
WEIGHTS_7B = 15_231_271_888


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Takes each GPU's free and total GiB."""

    def install(*sizes):
        rows = [f"{at}, GPU-{at}, {free << 10}, {total << 10}, A" for at, (free, total) in enumerate(sizes)]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        (tmp_path / "nvidia-smi").chmod(0o755)
        without_nvml(monkeypatch)
        return Pool()

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.fixture
def family(tmp_path):
    def make(config=QWEN_7B, weights=WEIGHTS_7B, files=("model.safetensors",)):
        folder = tmp_path / "model"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        for name in files:
            with (folder / name).open("wb") as sparse:
                sparse.truncate(weights)
        return family_for(Checkpoint("model", folder))

    return make


def footprint(pool, engine, family, dtype="bfloat16", **engine_args):
    return engine.footprint(Side(engine, family, dtype, engine_args), Capacity(), pool.memory())


def sizing(family, requests=(), dtype="float32"):
    engine = VllmEngine()
    return engine.load_arguments(Side(engine, family, dtype), Capacity().covering(requests))["sizing"]


def test_7b_on_24_gb_takes_turns_with_no_float32_reference(gpus, family):
    pool, model = gpus((23, 24)), family()
    theirs, ours = footprint(pool, VllmEngine(), model), footprint(pool, HfEngine(), model)
    assert not float32_fits(model)
    assert (pool.has_room(theirs), pool.has_room(ours), pool.fit_together([theirs, ours])) == (
        True,
        True,
        False,
    )
    # The trial of 16,384 tokens alone takes 1.2 GB in one MLP, and the logits of 1,024 sequences 0.6 GB.
    assert theirs[0] > WEIGHTS_7B + 3 * GIB
    assert VllmEngine().placement(theirs, pool.memory())["share"] <= 0.9


def test_7b_on_80_gb_has_a_float32_reference_beside_it(gpus, family):
    pool, model = gpus((79, 80)), family()
    assert float32_fits(model)
    assert pool.fit_together(
        [footprint(pool, VllmEngine(), model), footprint(pool, HfEngine(), model, "float32")]
    )


def test_the_reference_keeps_off_vllms_gpu_and_spreads_only_if_it_must(gpus, family):
    pool, model = gpus(*[(23, 24)] * 4), family()
    theirs, exact = footprint(pool, VllmEngine(), model), footprint(pool, HfEngine(), model, "float32")
    assert ([*theirs], [*exact], [*footprint(pool, HfEngine(), model)]) == ([0], [2, 3], [3])
    assert [*footprint(gpus((23, 24), (23, 24), (2, 24)), HfEngine(), model)] == [1]


def test_room_on_another_gpu_is_no_room_for_vllm(gpus, family):
    pool, model = gpus((10, 24), (23, 24), (23, 24)), family()
    assert not pool.has_room(footprint(pool, VllmEngine(), model))


def test_ranks_share_the_weights_and_not_their_working_space(gpus, family):
    pool, model = gpus((23, 24), (23, 24)), family()
    one, two = (footprint(pool, VllmEngine(), model, tensor_parallel_size=ranks) for ranks in (1, 2))
    assert one[0] / 2 + GIB < two[0] == two[1] < one[0] - WEIGHTS_7B / 2


def test_a_users_share_of_the_gpu_is_all_counted(gpus, family):
    assert footprint(gpus((79, 80)), VllmEngine(), family(), gpu_memory_utilization=0.5) == {0: 40 * GIB}


def test_mistrals_second_copy_is_not_counted(family):
    model = family(files=["model-1.safetensors", "consolidated.safetensors"])
    assert model.checkpoint.weight_bytes == WEIGHTS_7B


@pytest.mark.parametrize(("cases", "sequences"), [(2, 16), (17, 32), (500, 32)])
def test_a_recurrent_model_has_a_state_for_each_sequence(family, cases, sequences):
    model = family({**QWEN_7B, "model_type": "falcon_h1", "mamba_d_state": 256, "mamba_d_ssm": 3072})
    found = sizing(model, [Request(prompt="Hi")] * cases)
    assert found["arguments"]["max_num_seqs"] == sequences
    assert found["kv_bytes"] > sequences * 28 * 3072 * 256 * 4


def test_other_models_keep_vllms_own_batch_size(family):
    assert "max_num_seqs" not in sizing(family())["arguments"]


def test_whispers_cache_holds_its_cross_attention(family):
    large = {"model_type": "whisper", "is_encoder_decoder": True, "d_model": 1280, "decoder_layers": 32}
    large |= {"decoder_attention_heads": 20, "max_source_positions": 1500, "max_target_positions": 448}
    assert sizing(family(large))["kv_bytes"] >= (1500 + 448) * 2 * 32 * 1280 * 4 + GIB


def test_auto_is_16_bits_on_a_gpu_that_has_no_other_kernels(gpus, family):
    gpus((79, 80))
    latent = family({**QWEN_7B, "torch_dtype": "float32", "kv_lora_rank": 512})
    assert default_dtype(Options("model"), latent) == "bfloat16"


def test_a_worker_finds_its_environments_programs_and_keeps_nccl_on_loopback(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    variables = worker_variables(Environment(Path(sys.executable)))
    assert variables["PATH"].split(os.pathsep) == [str(Path(sys.executable).parent), "/usr/bin"]
    assert variables["NCCL_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("test", "seen"), [("def test_it(parity): pass", ["0,1", "2,3"]), ("", ["0,1,2,3"] * 2)]
)
def test_an_xdist_worker_has_its_gpus_before_anything_is_imported(pytester, monkeypatch, test, seen):
    """A run that has no test of ours keeps them all."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    pytester.makeconftest("""
        import os, pathlib
        if worker := os.environ.get("PYTEST_XDIST_WORKER"):
            pathlib.Path(f"{worker}.seen").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    """)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    pytester.makepyfile(test_it=f"{test}\ndef test_other(): pass")
    pytester.runpytest_subprocess("-n", "2")
    assert [path.read_text() for path in sorted(pytester.path.glob("*.seen"))] == seen


def test_tf32_is_turned_off_unless_the_user_asks_for_it(monkeypatch):
    import torch

    from harness.engines.worker.precision import TF32_OFF, turn_off_tf32

    monkeypatch.setattr(os, "environ", {"TRITON_F32_DEFAULT": "tf32"})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert "TRITON_F32_DEFAULT=tf32" in turn_off_tf32()
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    os.environ.clear()
    assert (turn_off_tf32(), os.environ) == ("off", TF32_OFF)
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"


def test_a_reference_on_several_gpus_gets_only_those_and_no_cpu(monkeypatch):
    import torch

    from harness.families.shared.loading import spread_over

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (gpu * GIB, 24 * GIB))
    assert spread_over([2, 3]) == {"device_map": "auto", "max_memory": {2: 2 * GIB, 3: 3 * GIB}}
