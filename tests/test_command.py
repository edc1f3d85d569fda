"""The command, as a user meets it."""

import json
import time

import pytest
from commands import run, start

from harness.report.markdown import fenced
from harness.report.terminal import printable


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "No model was given"),
        (["./no/such/folder"], "There is no folder"),
        (["nobody/no-such-model-for-vllm-parity"], "Check its spelling"),
        (["{tmp}"], "no config.json"),
        (["{llava}", "--image", "{tmp}/missing.png"], "does not exist"),
        (["{llava}", "--image", "{tmp}/bad.jsonl"], "not an image"),
        (["{llava}", "--cases", "{tmp}/bad.jsonl"], "line 2"),
        (["{llava}", "--size-factors", "1,0"], "above 0"),
        (["{llava}", "--size-factors", "big"], "0.25,0.5,1"),
        (["{llava}", "--prompt", "<image> and <image>"], "Prompt 1"),
        (["{llava}", "--tolerance", "nan"], "--tolerance"),
        (["{llava}", "--dtype", "int4"], "bfloat16"),
        (["{llava}", "--engine-arg", "eager"], "KEY=VALUE"),
        (["{llava}", "--candidate", "vlm"], "neither an engine nor a file"),
        (["{llava}", "--candidate", "http://me:secret@127.0.0.1:1/v1"], "VLLM_API_KEY"),
        (["{llava}", "--only", "nothing"], "No case is named"),
        (["{llava}", "--json", "{tmp}"], "cannot be written"),
        (["{llava}", "--cases", "{tmp}/bad.jsonl", "--json", "{tmp}/bad.jsonl"], "would replace"),
        (["{llama}", "--audio", "{tmp}/bad.jsonl"], "takes none"),
        (["{llama}", "--no-such-option"], "No such option"),
    ],
)
def test_bad_input_exits_with_2_before_any_engine_starts(llama, llava, tmp_path, arguments, words):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "fine"}\n{"prompt": \n{"prompt": "fine"}\n')
    began = time.monotonic()
    code, output = run("check", *(word.format(llama=llama, llava=llava, tmp=tmp_path) for word in arguments))
    assert code == 2, output
    assert words in output
    assert not any(word in output for word in ("Traceback", "Starting", "secret"))
    assert time.monotonic() - began < 15


@pytest.mark.engine
def test_a_tiny_checkpoint_is_checked_and_the_result_saved(tmp_path):
    model, saved, page = tmp_path / "model", tmp_path / "result.json", tmp_path / "report.html"
    assert run("tiny", "llava", model)[0] == 0
    code, output = run("check", model, "--size-factors", "0.5,0.5", "--json", saved, "--html", page)
    assert code == 0, output
    assert "EQUIVALENT: " in output
    result = json.loads(saved.read_text(), parse_constant=pytest.fail)
    assert (result["format"], result["verdict"], result["stage"]) == (1, "equivalent", None)
    assert [case["verdict"] for case in result["cases"]] == ["equivalent"] * 4
    assert "cherry_blossom" in page.read_text()


def test_doctor_and_envs(tmp_path):
    code, output = run("doctor")
    assert (code, "transformers" in output.lower()) == (0, True)
    assert run("envs", "list", VLLM_PARITY_CACHE=tmp_path)[1].startswith("There are none")
    assert run("envs", "remove", "vllm@1.0", VLLM_PARITY_CACHE=tmp_path)[0] == 2


def test_foreign_text_stays_text():
    assert printable("a\x1b[2J\u202eb\n") == "a\\x1b[2J\\u202eb\n"
    assert fenced("````\n<b>") == "`````text\n````\n<b>\n`````"


@pytest.mark.parametrize("arguments", [["--help"], ["--no-such-flag"], ["envs", "remove", "no-such"]])
def test_closed_output_is_neither_a_pass_nor_a_difference(arguments):
    with start(*arguments) as process:
        process.stdout.close()
    assert process.returncode > 1
