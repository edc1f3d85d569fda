"""`--watch` and `--keep-warm` on real engines, for the kinds of check that generate nothing."""

import json
import signal

import pytest
from commands import start

from benchmarks.pooling_faults import EMBEDDER
from harness.core.system.files import cache_folder
from harness.runtime.warm_store import running


def texts(count):
    return "".join(f"{'Hello there. ' * number}\n" for number in range(1, count + 1))


def wrong_rollouts(count):
    row = {"prompt_token_ids": [5, 6], "completion_token_ids": [*range(7, 39)], "logprobs": [-0.01] * 32}
    return f"{json.dumps(row)}\n" * count


@pytest.fixture(autouse=True)
def _own_launchers(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "environments").symlink_to(cache_folder() / "environments")
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path / "cache"))
    yield
    for kept in running():
        kept.stop()


@pytest.mark.parametrize(
    ("model", "flag", "name", "rows", "verdict", "engines"),
    [
        pytest.param(EMBEDDER, "--cases", "cases.txt", texts, "equivalent", 2, id="pooling"),
        pytest.param("tiny llama", "--rollouts", "r.jsonl", wrong_rollouts, "different", 1, id="rollouts"),
    ],
)
def test_an_edit_is_checked_on_the_same_warm_engines(
    find_model, tmp_path, model, flag, name, rows, verdict, engines
):
    file, saved, seen = tmp_path / name, tmp_path / "result.json", []
    file.write_text(rows(2))
    with start("check", find_model(model), flag, file, "--watch", "--keep-warm", "--json", saved) as process:
        try:
            for line in process.stdout:
                print(line, end="")
                if line.startswith("Watching for changes"):
                    result, launchers = (
                        json.loads(saved.read_text()),
                        {kept.about["pid"] for kept in running()},
                    )
                    seen.append((result["verdict"], len(result["cases"]), launchers))
                    if len(seen) == 2:
                        break
                    file.write_text(rows(3))
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    left = {kept.about["pid"] for kept in running()}
    assert seen == [(verdict, 2, left), (verdict, 3, left)]
    assert (len(left), process.returncode) == (engines, 130)
