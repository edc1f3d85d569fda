"""The survey on real engines."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import wait_for

import harness
from harness.known.files import read_known
from harness.known.survey import Row
from harness.survey import run
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine
AGREE = ["gemma2", "gpt2", "llama", "mixtral", "olmo2", "qwen3", "qwen3_moe", "qwen2_5_vl", "idefics3"]
DIFFER = ["bloom", "cohere2", "gemma3"]
ENGINES = str(Path(__file__).parents[1] / "engines")


def command(folder, *words):
    return [sys.executable, "-m", "harness", "survey", *words, "--json", str(folder / "survey.json")]


def survey(folder, *words, **variables):
    done = subprocess.run(command(folder, *words), capture_output=True, text=True, env=os.environ | variables)
    rows = json.loads((folder / "survey.json").read_text())["architectures"] if done.returncode != 2 else []
    return done, {row["model_type"] + (f" {row['variant']}" if row["variant"] else ""): row for row in rows}


def test_a_dozen_architectures(tmp_path):
    page = tmp_path / "survey.html"
    done, rows = survey(tmp_path, *AGREE, *DIFFER, "--no-variants", "--known=default", f"--html={page}")
    assert done.returncode == 0, done.stdout + done.stderr
    expected = {**dict.fromkeys(AGREE, "agrees"), **dict.fromkeys(DIFFER, "known")}
    assert {name: row["status"] for name, row in rows.items()} == expected
    assert rows["bloom"]["location"] == {"part": "decoder", "layer": 0, "block": "mlp", "step": "activation"}
    assert all(row["implementation"] for row in rows.values())
    assert (
        "vllm-parity tiny type:bloom tiny-bloom &amp;&amp; vllm-parity check tiny-bloom" in page.read_text()
    )


@pytest.mark.extended
def test_a_check_names_a_known_difference_and_does_not_pass(tmp_path):
    result = harness.check(write_tiny("bloom", tmp_path / "bloom"), prompts=["Hello there"])
    assert result.exit_code == 1
    assert any("known difference" in note and "GELU" in note for note in result.notes)


@pytest.mark.extended
def test_a_saved_survey_is_a_known_file_and_says_what_is_fixed(tmp_path):
    done, rows = survey(tmp_path, "bloom", "llama", "--no-variants")
    assert (done.returncode, rows["bloom"]["status"]) == (1, "new")
    assert "GELU" in done.stdout
    listed = [rows["bloom"], {**rows["bloom"], "model_type": "llama"}]
    (tmp_path / "known.json").write_text(json.dumps({"format": 1, "architectures": listed}))
    done, rows = survey(tmp_path, "bloom", "llama", "--no-variants", f"--known={tmp_path / 'known.json'}")
    assert (done.returncode, rows["bloom"]["status"], rows["llama"]["status"]) == (0, "known", "fixed")


@pytest.mark.extended
def test_a_named_type_has_its_variants(tmp_path):
    done, rows = survey(tmp_path, "llama")
    assert {"llama", "llama attention_bias", "llama tie_word_embeddings"} <= set(rows), done.stdout


@pytest.mark.extended
def test_a_crash_or_a_hang_costs_one_row(tmp_path):
    # The timeout also covers importing vLLM, which is silent and takes over 25 s beside other engines.
    sabotage = ["--engine-arg=worker_extension_cls=saboteur.Extension", "--timeout=90", "--jobs=2"]
    types = ["gpt2", "llama", "qwen3", "olmo2"]
    variables = {"PYTHONPATH": ENGINES, "SABOTAGE": "gpt2=CRASH llama=STARVE"}
    done, rows = survey(tmp_path, *types, "--no-variants", *sabotage, **variables)
    assert [rows[name]["verdict"] for name in types] == ["error", "error", "equivalent", "equivalent"]
    assert ("SIGSEGV" in rows["gpt2"]["reason"], "no progress" in rows["llama"]["reason"]) == (True, True)
    assert done.returncode == 3


@pytest.mark.extended
def test_an_interrupted_survey_keeps_its_rows_and_leaves_no_process(tmp_path):
    with (tmp_path / "log").open("w") as log:
        running = subprocess.Popen(command(tmp_path, "--kind=text", "--jobs=2"), stdout=log, stderr=log)
    wait_for(lambda: ": equivalent" in (tmp_path / "log").read_text())
    children = psutil.Process(running.pid).children(recursive=True)
    running.send_signal(signal.SIGTERM)
    assert running.wait(60) == 130
    saved = json.loads((tmp_path / "survey.json").read_text())
    assert saved["verdict"] == "error"
    assert {"equivalent", "error"} <= {row["verdict"] for row in saved["architectures"]}
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(children, 15)[1])


@pytest.mark.extended
def test_two_versions_of_vllm_are_compared(tmp_path):
    done, rows = survey(tmp_path, "qwen3", "--no-variants", "--reference=vllm@0.28.0")
    assert (done.returncode, rows["qwen3"]["versions"]["reference"]) == (0, "vllm 0.28.0"), done.stdout


@pytest.mark.extended
def test_pytest_runs_it_in_any_project_on_several_workers(pytester):
    pytester.makepyfile("def test_own(): assert False")
    words = ["-m", "survey", "-k", "[bloom] or [gpt2] or [llama]", "--parity-json=run.json"]
    pytester.runpytest_subprocess(*words, "-n", "2").assert_outcomes(passed=2, failed=1)
    assert len(json.loads((pytester.path / "run.json").read_text())["results"]) == 3
    shards = [
        pytester.runpytest_subprocess(
            *words, "--parity-known=default", f"--parity-shard={at}/2"
        ).parseoutcomes()
        for at in (1, 2)
    ]
    assert [sum(shard.get(name, 0) for shard in shards) for name in ("passed", "xfailed", "failed")] == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--known=missing.json"], "survey --json"),
        (["--candidate=http://127.0.0.1:1"], "give vllm or hf"),
        pytest.param(["lama"], "Did you mean llama", marks=pytest.mark.extended),
    ],
)
def test_bad_input_is_refused(tmp_path, words, remedy):
    done, _ = survey(tmp_path, *words)
    assert (done.returncode, remedy in done.stderr) == (2, True), done.stderr


@pytest.mark.more
@pytest.mark.engine
def test_a_type_with_no_float32_is_surveyed_in_16_bits():
    [[found]] = run.survey([Row("qwen3_next", verdict="error", kind="text")], False, {}, 1)
    assert (found.row.dtype, read_known("default").mark(found.row).status) == ("bfloat16", "agrees"), (
        found.row
    )


@pytest.mark.more
def test_an_unloaded_tensor_is_known_only_by_a_control_that_agrees():
    known = read_known("default")
    listed = [Row("afmoe", "tie_word_embeddings", verdict="error", kind="text")]
    [[found]] = run.survey(listed, False, {}, 1)
    assert (found.row.control.verdict, known.mark(found.row).status) == ("equivalent", "known"), found.row
    second_fault = {"engine_args": {"hf_overrides": {"rms_norm_eps": 0.1}}}
    [[found]] = run.survey(listed, False, second_fault, 1)
    assert (found.row.control.verdict, known.mark(found.row).status) == ("different", "new"), found.row
