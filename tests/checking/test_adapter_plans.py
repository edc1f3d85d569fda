"""What a plan makes of adapters. No engine starts, and the adapters' weights are made up."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.job import rounds
from harness.core.options import Options
from harness.core.system import extras
from harness.engines.local.capacity import Capacity


@pytest.fixture
def base(tmp_path):
    folder = tmp_path / "base"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "model.safetensors").write_bytes(b"weights")
    return str(folder)


@pytest.fixture
def adapter(tmp_path, base):
    def write(name="adapter", encoding="utf-8", **config):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        config = {"peft_type": "LORA", "r": 8, "base_model_name_or_path": base, **config}
        (folder / "adapter_config.json").write_text(json.dumps(config), encoding)
        save_file({"q_proj.lora_A.weight": np.ones((8, 8))}, folder / "adapter_model.safetensors")
        return folder

    return write


@pytest.fixture
def plan(tmp_path):
    return lambda model, **options: make_plan(Options(model, **{"prompts": ["Hi"], **options}), tmp_path)


def test_vllm_is_sized_from_the_largest_rank_of_any_module(plan, base, adapter):
    side = plan(base, adapters=[adapter("a"), adapter("b", rank_pattern={"v_proj": 48})]).candidate
    sized = side.engine.load_arguments(side, Capacity())["sizing"]["arguments"]
    assert (sized["enable_lora"], sized["max_lora_rank"], sized.get("max_loras")) == (True, 64, None)


def test_adapters_in_folders_of_one_name_get_cases_of_their_own(plan, base, adapter):
    jobs = plan(base, adapters=[adapter("one/final"), adapter("two/final")]).jobs
    assert len({job.name for job in jobs}) == len({job.request.key() for job in jobs}) == 8


def test_the_base_model_shares_a_batch_with_the_adapters(plan, base, adapter):
    last = rounds(plan(base, adapters=[adapter("one"), adapter("two")]).jobs)[-1]
    assert [(job.schedule, job.request.adapter) for job in last] == [
        ("batch", None),
        ("batch", 0),
        ("batch", 1),
    ]


def test_a_trainers_checkpoint_is_an_adapter_on_its_base(plan, base, adapter):
    (folder := adapter()).joinpath("training_args.bin").write_bytes(b"settings")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    made = plan(folder)
    assert (made.family.checkpoint.name, made.terms.adapters) == (base, (str(folder),))
    assert "give --chat-template" in str(made.notes)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, "Give the base as MODEL"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 8}, "learned prompt"),
        ({"encoding": "utf-8-sig"}, "no byte order mark"),
        ({"encoding": "utf-16"}, "no byte order mark"),
    ],
)
def test_an_unusable_adapter_is_refused(plan, adapter, config, words):
    with pytest.raises(InputError, match=words):
        plan(adapter(**config))


def test_other_bad_input_is_refused(plan, base, adapter, monkeypatch):
    one, cut = adapter("one"), adapter("cut")
    (cut / "adapter_model.safetensors").write_bytes(b"version https")
    for options, words in [
        ({"adapters": [base]}, "no adapter_config.json"),
        ({"adapters": [cut]}, "Copy or save it again"),
        ({"adapters": [one, one], "candidate_model": base}, "one adapter"),
        ({"max_kl": 0.1, "temperature": 0.7}, "plain greedy"),
    ]:
        with pytest.raises(InputError, match=words):
            plan(base, **options)
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install peft"):
        plan(one)
