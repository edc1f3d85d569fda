"""What a run leaves behind: no secret, no stale pass, and no replaced link."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from commands import run
from PIL import Image

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.core.secrets import hide
from harness.core.system.files import write_atomic
from harness.report import saving

PASSED = json.loads((Path(__file__).parent / "data/result-format-1.json").read_text()) | {
    "verdict": "equivalent"
}


@pytest.mark.parametrize(
    "arguments",
    [
        {"hf_token": "s3cret"},
        {"model_loader_extra_config": {"s3": [{"AWS_SECRET_ACCESS_KEY": "s3cret"}]}},
        {"kv_transfer_config": {"headers": {"Authorization": "Bearer s3cret", "api-key": "s3cret"}}},
        {"credentials": {"anything": ["s3cret"]}},
        {"tokenizer": "https://me:s3cret@example.org/t", "url": "https://example.org/t?token=s3cret&a=1"},
    ],
)
def test_a_secret_is_hidden_at_any_depth(arguments):
    command = Options("m", engine_args=arguments, processor_args=arguments).command()
    assert "s3cret" not in command
    assert "[hidden]" in command


def test_what_only_sounds_like_a_secret_is_kept():
    arguments = {"max_num_batched_tokens": 8, "tokenizer": "a/b", "image_token": "<img>", "hf_token": True}
    assert hide(arguments) == arguments


@pytest.mark.parametrize("prompt", ["a\tb\nc", "zero\u200bwidth 'é' \\n", "plain 'text' $HOME"])
def test_a_shell_reads_the_offered_command_back_as_it_was_given(prompt):
    command = Options("m", prompts=[prompt]).command()
    script = command.replace("vllm-parity check m --prompt", "printf %s")
    assert command.isprintable()
    assert subprocess.check_output(["bash", "-c", script]).decode() == prompt


@pytest.mark.parametrize("mistake", [["./no/such/model"], ["--no-such-flag"], ["--max-tokens", "many"]])
def test_bad_input_does_not_leave_the_last_runs_pass(tmp_path, mistake):
    saved, other = tmp_path / "result.json", tmp_path / "notes.html"
    saved.write_text(json.dumps(PASSED))
    other.write_text("mine")
    assert run("check", *mistake, "--json", saved, "--html", other)[0] == 2
    assert (json.loads(saved.read_text())["verdict"], other.read_text()) == ("error", "mine")


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_atomic(tmp_path / "link", b"new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_bytes()) == (True, b"new")


UNDER_A_CAP = """
import resource, sys, psutil, soundfile, soxr
from pathlib import Path
from harness.media.audio import prepare_audio
from harness.media.image import picture_from_file
path, room = Path(sys.argv[1]), psutil.Process().memory_info().vms + int(sys.argv[2]) * 10**6
resource.setrlimit(resource.RLIMIT_AS, (room, room))
prepare_audio(path, path.parent) if path.suffix == ".wav" else picture_from_file(path)
"""


def under_a_cap(path, megabytes):
    command = [sys.executable, "-c", UNDER_A_CAP, path, str(megabytes)]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


def test_a_clip_takes_memory_in_proportion_and_running_out_is_called_that(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((48_000 * 300, 2), np.int16), 48_000)  # 58 MB
    Image.new("L", (9000, 9000)).save(tmp_path / "a.png")
    assert under_a_cap(tmp_path / "a.wav", 150) == ""
    for name in ("a.wav", "a.png"):
        assert f"{name} does not fit in the memory" in under_a_cap(tmp_path / name, 30)


def test_a_known_file_under_the_home_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saving.save_json(Result("model", verdict="different"), known := tmp_path / "known.json")
    before = known.read_bytes()
    saving.retire(known, "~/known.json")
    with pytest.raises(InputError, match="would replace"):
        saving.check_outputs({"json": known}, ["~/known.json"])
    assert known.read_bytes() == before
