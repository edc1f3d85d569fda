"""Models from the Hub: which files are fetched, and what happens when the Hub fails."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from commands import run
from huggingface_hub import constants, file_download, hf_api
from mock_hub import NAME, MockHub

from harness.checkpoints import hub_calls, hub_snapshots
from harness.checkpoints.hub import find_checkpoint, hub_notes
from harness.core.errors import EngineError, InputError

MODEL = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights"}
TEMPLATE = "additional_chat_templates/tool_use.jinja"
BUSY = [(429, {}), (500, {}), (503, {})]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    server.push({**MODEL, TEMPLATE: b"tools"})
    monkeypatch.setenv("VLLM_PARITY_CACHE", str(tmp_path / "cache"))
    for name, value in {
        "ENDPOINT": server.url,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Before 1.0, huggingface_hub keeps a copy of this.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(hub_calls, "WAITS", (0, 0, 0))
    monkeypatch.setattr(hub_snapshots, "LOOKUP_SECONDS", 1)
    monkeypatch.setattr(hub_snapshots, "_confirmed", set())
    yield server
    server.close()


def fetched(**options):
    folder = find_checkpoint(NAME, **options).folder
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def cached_by_an_earlier_run():
    folder = find_checkpoint(NAME).folder
    hub_snapshots._confirmed.clear()
    return folder


def test_all_that_an_engine_reads_is_fetched_and_no_more(hub):
    read = {TEMPLATE, "additional_chat_templates/rag[2].jinja", "qformer_tokenizer/vocab.txt"}
    read |= {
        "audio_tokenizer/model.safetensors",
        "sparse_linear.pt",
        "tokenizer.model.v3",
        "mean/config.json",
    }
    unread = {
        "README.md",
        "pytorch_model.bin",
        "onnx/tokenizer.json",
        "checkpoint-500/config.json",
        "a/b.json",
    }
    hub.push({**MODEL, **dict.fromkeys(read | unread, b"{}"), "modules.json": b'[{"path": "mean"}]'})
    weights = {"model.safetensors", "audio_tokenizer/model.safetensors", "sparse_linear.pt"}
    assert fetched(weights=False) == {"config.json", "modules.json", *read} - weights
    assert fetched() == {*MODEL, "modules.json", *read}


def test_the_folders_that_a_checkpoints_code_or_index_may_name_are_fetched(hub):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "tower/model-2.safetensors"}})
    read = ["modeling.py", "layers/norm.py", "layers/table.json", "model-1.safetensors"]
    read = {**dict.fromkeys([*read, "tower/model-2.safetensors"], b"x"), "config.json": b'{"auto_map": {}}'}
    read["model.safetensors.index.json"] = index.encode()
    hub.push({**read, "original/params.json": b"{}", "layers/other.safetensors": b"x"})
    assert fetched() == set(read)


def test_a_snapshot_that_lacks_a_file_is_completed_or_else_refused(hub):
    cached_by_an_earlier_run().joinpath(TEMPLATE).unlink()
    assert TEMPLATE in fetched()
    cached_by_an_earlier_run().joinpath(TEMPLATE).unlink()
    hub.close()
    with pytest.raises(InputError, match=f"lacks {TEMPLATE}, and the Hub cannot be reached"):
        find_checkpoint(NAME)


def test_a_partial_snapshot_that_another_program_made_is_not_used_in_silence(hub):
    for file in MODEL:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.close()
    assert "it may lack some" in hub_notes(find_checkpoint(NAME))[0]


def test_a_branch_that_moved_is_followed_in_one_process_and_then_offline(hub):
    first, second = find_checkpoint(NAME).revision, hub.push({**MODEL, "vocab.txt": b"a"})
    assert find_checkpoint(NAME).revision == second != first
    hub.main = first
    assert find_checkpoint(NAME).revision == first
    hub.close()
    assert find_checkpoint(NAME).revision == first


@pytest.mark.parametrize("failure", [*BUSY, (429, {"Retry-After": 0}), 1.2])
def test_one_failure_neither_stops_a_run_nor_gives_an_old_snapshot(hub, failure):
    cached_by_an_earlier_run()
    newest, hub.failures = hub.push({**MODEL, "vocab.txt": b"a"}), [failure]
    checkpoint = find_checkpoint(NAME)
    assert (checkpoint.revision, hub_notes(checkpoint), hub.failures) == (newest, [], [])


@pytest.mark.parametrize("route", ["/tree/", "/resolve/"])
def test_one_rate_limit_in_a_download_is_waited_out(hub, route):
    hub.failing, hub.failures = route, [(429, {"Retry-After": 0})]
    assert fetched() == {*MODEL, TEMPLATE}


@pytest.mark.parametrize(("failure", "words"), [((429, {}), "429"), ((502, {}), "502"), (1.2, "in time")])
def test_a_failing_hub_is_not_taken_for_a_misspelt_name(hub, failure, words):
    hub.failures = [failure] * 9
    with pytest.raises(EngineError, match=words) as raised:
        find_checkpoint(NAME)
    assert "spelling" not in str(raised.value)


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), InputError, "is gated"),
        ((404, {"X-Error-Code": "EntryNotFound"}), EngineError, "could not be downloaded"),
    ],
)
def test_a_file_that_is_listed_and_withheld_is_no_misspelt_name(hub, failure, kind, words):
    hub.failing, hub.failures = "/resolve/", [failure] * 9
    with pytest.raises(kind, match=words):
        find_checkpoint(NAME)


def test_a_misspelt_name_is_not_tried_again(hub):
    with pytest.raises(InputError, match="Check its spelling"):
        find_checkpoint("org/modle")
    assert hub.asked.count("/api/models/org/modle") == 1


def test_under_a_lasting_rate_limit_the_cached_copy_must_be_asked_for(hub):
    commit = cached_by_an_earlier_run().name
    hub.failures = [(429, {"RateLimit": '"api";r=0;t=240'})] * 9
    with pytest.raises(EngineError, match=f"Try again in 240 s.*--revision {commit}"):
        find_checkpoint(NAME)
    assert find_checkpoint(NAME, commit).revision == commit
    assert len(hub.failures) == 8


def test_a_run_of_many_checks_goes_on_with_the_commit_that_it_was_told(hub):
    find_checkpoint(NAME)
    hub.failures = [(429, {})] * 9
    for _ in range(3):
        assert "HTTP 429" in hub_notes(find_checkpoint(NAME))[0]
    assert len(hub.failures) == 5


@pytest.mark.parametrize("status", [401, 404, 503])
def test_a_cached_copy_that_the_hub_does_not_confirm_is_named(hub, status, capsys):
    commit = cached_by_an_earlier_run().name
    hub.failures = [(status, {})] * 4
    [note] = hub_notes(find_checkpoint(NAME))
    assert commit[:12] in note
    assert f"HTTP {status}" in note
    assert note in capsys.readouterr().err


def test_tool_cases_use_the_template_for_tools(hub, llama, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(llama).iterdir()}
    hub.push({**files, TEMPLATE: b"{{ raise_exception('the template for tools ran') }}"})
    cases = shutil.copy(Path(__file__).parents[1] / "data/cases/tools.jsonl", tmp_path)
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}
    code, output = run("check", NAME, "--cases", cases, "--inputs-only", **variables)
    assert (code != 0, "the template for tools ran" in output) == (True, True), output


def test_gguf_is_told_that_it_is_gguf(hub, tmp_path):
    for folder, names in {"bare": ["a.gguf"], "configured": ["a.gguf", "config.json"], "blob": ["a"]}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            (tmp_path / folder / name).write_bytes(MODEL.get(name, b"GGUF\3"))
    hub.push({"config.json": MODEL["config.json"], "Q4/a.gguf": b"GGUF"})
    paths = [str(tmp_path / path) for path in ("bare", "configured", "bare/a.gguf", "blob/a")]
    for name in (*paths, NAME, f"{NAME}:Q4_K_M", f"{NAME}/a.gguf"):
        with pytest.raises(InputError, match=r"only as GGUF.*converted from"):
            find_checkpoint(name)
    assert not list(tmp_path.glob("hub/**/*.gguf"))
    hub.push({**MODEL, "a.gguf": b"GGUF"})
    assert find_checkpoint(NAME).weight_bytes == len(MODEL["model.safetensors"])
