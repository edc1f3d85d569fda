"""Every option against every kind of check, on checkpoints that can be planned for and never run."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from commands import start
from made_up_checkpoints import write_checkpoint
from safetensors.numpy import save_file

from harness.core.errors import InputError
from harness.core.options import FLAGS, KINDS, USES, Options
from harness.running.check import run_check

ASSETS = Path(__file__).parents[1] / "assets"
VALUES = {
    "reference": "hf", "candidate": "hf", "candidate_model": "{model}", "revision": "main",
    "adapters": "{folder}/adapter", "dtype": "float32", "task": "{task}", "suite": "edge", "prompts": "Hello",
    "images": "{assets}/cat.png", "audio": "{assets}/speech.wav", "videos": "{assets}/baby_reading.mp4",
    "cases": "{folder}/cases.jsonl", "rollouts": "{folder}/rollouts.jsonl", "only": "nothing",
    "size_factors": [0.5], "frame_counts": [2], "max_tokens": 4, "num_logprobs": 3, "raw_prompts": True,
    "chat_template": "{model}/chat_template.jinja", "template_args": {"thinking": False}, "temperature": 0.7,
    "top_p": 0.9, "top_k": 5, "seed": 0, "raw_images": True, "inputs_only": True,
    "engine_args": {"logprobs_mode": "raw_logprobs"}, "processor_args": {"do_resize": False},
    "tolerance": 0.1, "max_kl": 0.1, "min_top1": 0.9, "max_perplexity_ratio": 1.1, "trust_remote_code": True,
    "explain": True, "no_cache": True, "timeout": 5, "sanitizer": str.strip, "keep_warm": True, "watch": True,
    "known": "default", "reference_memory": "1GB", "serve": "vllm serve {model}", "skip_bad_rows": True,
    "sample": 1, "in_order": True, "candidate_args": {"max_num_seqs": 2},
    "reference_args": {"max_num_seqs": 2}, "repro": "{folder}/shown.py",
}  # fmt: skip
EVERYWHERE = "reference revision dtype only engine_args tolerance trust_remote_code explain no_cache timeout"
PROMISED = {
    "pooling": f"{EVERYWHERE} candidate candidate_model task suite prompts cases raw_prompts known",
    "rollouts": f"{EVERYWHERE} rollouts adapters temperature top_p top_k raw_images processor_args",
}
END_OF_THE_PLAN = "No case is named|holds no rollout to check"
"""Each check here asks for a case that is not there, so that it ends before an engine starts."""
LATER_OBJECTIONS = {
    "revision": "is a folder, so it has no revision",
    **dict.fromkeys(("images", "audio", "videos", "frame_counts"), "takes no"),
    **dict.fromkeys(("skip_bad_rows", "sample"), "no file was given|holds no rollout to check"),
    "in_order": "is for the rows of a file",
    "reference_args": "the reference is none",
}
"""The made-up checkpoints are folders that take only text. These options get as far as finding that out."""


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """Gives the keywords of a check of one kind, with one more option if it is named."""
    folder = tmp_path_factory.mktemp("kinds")
    decoder = write_checkpoint(folder / "decoder")
    encoder = write_checkpoint(folder / "encoder", {"model_type": "bert", "architectures": ["BertModel"]})
    row = {"prompt_token_ids": [2, 3], "completion_token_ids": [4], "logprobs": [-1.0]}
    (folder / "rollouts.jsonl").write_text(json.dumps(row))
    (folder / "cases.jsonl").write_text(json.dumps({"prompt": "Hello"}))
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    save_file({"q_proj.lora_A.weight": np.ones((8, 8))}, folder / "adapter" / "adapter_model.safetensors")

    def keywords(kind, name=None):
        model, task = (encoder, "embed") if kind == "pooling" else (decoder, "generate")
        names = ["only", *["rollouts"] * (kind == "rollouts"), *filter(None, [name])]
        places = {"model": model, "folder": folder, "task": task, "assets": ASSETS}
        values = {name: VALUES[name] for name in names}
        return {"model": model} | {
            k: v.format(**places) if isinstance(v, str) else v for k, v in values.items()
        }

    return keywords


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", USES)
def test_an_option_is_taken_or_refused_as_it_declares(asked, name, kind):
    with pytest.raises(InputError) as raised:
        run_check(Options(**asked(kind, name)))
    message, use = str(raised.value), USES[name]
    # --rollouts is what makes a check of a model that generates one of rollouts.
    if kind in use.kinds or (name, kind) == ("rollouts", "generate"):
        assert "does not apply" not in message
        assert re.search(LATER_OBJECTIONS.get(name, END_OF_THE_PLAN), message)
    else:
        shown = f"--{FLAGS[name].name}" if name in FLAGS else name
        assert use.purpose
        assert message.startswith(f"{shown} does not apply. It {use.purpose}, but ")
        assert {"pooling": "pooling model", "rollouts": "the file is the candidate"}[kind] in message


@pytest.mark.parametrize("kind", PROMISED)
def test_a_kind_takes_what_it_has_taken_and_the_options_for_checking_again(kind):
    promised = [*PROMISED[kind].split(), "keep_warm", "watch"]
    assert [name for name in promised if kind not in USES[name].kinds] == []


@pytest.mark.parametrize("kind", PROMISED)
def test_the_command_watches_each_kind(asked, kind):
    keywords, lines = asked(kind), []
    words = [f"--{name}={value}" for name, value in keywords.items() if name != "model"]
    with start("check", keywords["model"], *words, "--watch") as process:
        for line in process.stdout:
            lines.append(line)
            if "Watching for changes" in line:
                process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert re.search(END_OF_THE_PLAN, "".join(lines))
