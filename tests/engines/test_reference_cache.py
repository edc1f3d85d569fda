"""The cache of the reference's results, and the pool's use of memory."""

import pytest
from commands import run

import harness
from benchmarks import edits
from harness.engines.hf import cache
from harness.engines.local.engine import LocalSession
from harness.runtime.pool import Memory, Pool, shared_pool


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    return lambda: sorted((tmp_path / "references").glob("*"))


@pytest.fixture
def calls(monkeypatch):
    """Each (engine, method) that reached a worker."""
    seen, stream = [], LocalSession._stream

    def watched(engine, method, **arguments):
        seen.append((engine.engine.backend, method))
        return stream(engine, method, **arguments)

    monkeypatch.setattr(LocalSession, "_stream", watched)
    return seen


def test_a_second_run_asks_only_the_candidate(llava, entries, calls):
    first = harness.check(llava)
    assert calls[0] == ("hf", "look_ahead")
    assert ("hf", "score") in calls
    calls.clear()
    second = harness.check(llava)
    assert set(calls) == {("vllm", "generate")}
    assert (second.verdict, second.figures, second.stages) == ("equivalent", first.figures, first.stages)


def test_a_later_command_finds_what_an_earlier_one_stored(llama, tmp_path, entries):
    """Each has temporary files of its own, which the entries must not rest on."""
    stored = []
    for _ in range(2):
        code, output = run(
            "check", llama, "--candidate=hf", "--prompt=Hello", VLLM_PARITY_CACHE=str(tmp_path)
        )
        assert code == 0, output
        stored.append(entries())
    assert stored[0] == stored[1] != []


def test_a_corrupt_entry_is_computed_again(llava, entries, calls):
    first = harness.check(llava)
    for number, path in enumerate(entries()):
        data = path.read_bytes()
        path.write_bytes(data[:50] if number % 2 else data[:60] + bytes([data[60] ^ 1]) + data[61:])
    calls.clear()
    assert harness.check(llava).figures == first.figures
    assert ("hf", "score") in calls


def test_changed_weights_are_not_served_from_the_cache(llama, broken, entries):
    reference = broken(llama, lambda folder: None)
    assert harness.check(reference, candidate_model=llama)
    edits.scale_weight("model.norm.weight", 1.01)(reference)
    assert harness.check(reference, candidate_model=llama).stage == "model"


def test_the_cache_has_an_off_switch_and_a_bound(llava, entries, monkeypatch):
    assert harness.check(llava, no_cache=True)
    assert not entries()
    monkeypatch.setattr(cache, "DEFAULT_GIGABYTES", 0.0004)
    assert harness.check(llava)
    assert 0 < sum(path.stat().st_size for path in entries()) < 450_000


def test_engines_that_do_not_fit_together_take_turns(llama, monkeypatch):
    pool, most = shared_pool(), []

    def memory(_pool):
        """A device with room for one engine."""
        running = sum(engine.worker is not None for engine in [*pool._leased, *(e for _, e in pool._idle)])
        most.append(sum(engine.worker is not None for engine in pool._leased))
        return [Memory(0 if running else 2 << 30, 2 << 30)]

    for _, idle in pool._idle:
        idle.stop()
    monkeypatch.setattr(Pool, "memory", memory)
    result = harness.check(llama, no_cache=True, engine_args={"gpu_memory_utilization": 0.1})
    assert result, result
    assert max(most) == 1
