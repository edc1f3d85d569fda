"""Plans, and engines from entry points. The engine here is a fake: it tests our side of the protocol."""

import dataclasses
import importlib
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import harness
from harness.checking.plan import make_plan
from harness.checkpoints import checkpoint
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.job import Job
from harness.core.options import FLAGS, Options, given_options
from harness.core.request import MEDIA_FIELDS, Request
from harness.engines import sides
from harness.engines.recording.stored import as_recorded
from harness.kinds.generate.notes import generation_notes
from harness.media import MEDIA
from harness.media.audio import prepare_audio
from harness.tiny.shared.tokenizer import write_tokenizer

DATA = Path(__file__).parent.parent / "data"
PLUGIN = """
from contextlib import nullcontext
from harness import Capability, Engine, Logprobs, Session, Setup, Trace

class Steady(Engine):
    capabilities = {Capability.GENERATE}

    def start(self, side):
        return nullcontext(SteadySession(side))

class SteadySession(Session):
    def setup(self):
        return Setup("steady", "1.0", dtype="float32")

    def generate(self, jobs, spool):
        where = self.side.engine.where
        for job in jobs[1:] if where == "forgetful" else jobs:
            rows = Logprobs.from_rows([{1: -0.1 - (where == "off"), 2: -3.0}] * 8)
            yield job, Trace([5], output_ids=[1] * 8, logprobs=rows, stop="length", stop_at=8, text="a")

class Idle(Steady):
    capabilities = set()
"""
POINTS = """
[vllm_parity.engines]
steady = steady_plugin:Steady
idle = steady_plugin:Idle
odd = steady_plugin:Trace
lost = no_such_module:Engine
vllm = steady_plugin:Steady
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100}))
    return tmp_path / "model"


@pytest.fixture
def weighted(model):
    (model / "model.safetensors").write_bytes(b"never read")
    return str(model)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "steady_plugin.py").write_text(PLUGIN)
    (tmp_path / "steady-1.0.dist-info").mkdir()
    (tmp_path / "steady-1.0.dist-info/METADATA").write_text("Name: steady\nVersion: 1.0\n")
    (tmp_path / "steady-1.0.dist-info/entry_points.txt").write_text(POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("steady_plugin", None)


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [("steady", "equivalent"), ("steady@off", "different"), ("steady@forgetful", "error")],
)
def test_an_engine_from_an_entry_point_is_checked(installed, model, candidate, verdict):
    result = harness.check(model, reference="steady", candidate=candidate, explain=True)
    assert (result.verdict, result.candidate.label, result.location) == (verdict, "steady 1.0", None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidate": "idle"}, "lack Capability.GENERATE"),
        ({"candidate": "odd"}, "not a subclass"),
        ({"candidate": "lost"}, "no_such_module.*uninstall"),
        ({"candidate": "stedy"}, "neither an engine nor a file.*steady"),
        ({"candidate": "steady", "inputs_only": True}, "show their pixels"),
    ],
)
def test_an_engine_that_cannot_serve_is_bad_input(installed, weighted, options, words):
    with pytest.raises(harness.InputError, match=words):
        harness.check(weighted, **options)


def test_a_run_across_midnight_is_made_again(installed, model, monkeypatch):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %b') }}")
    days = [25]
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(strftime=lambda form: f"{form} {days[0]}"))
    session = importlib.import_module("steady_plugin").SteadySession
    generate = session.generate

    def until_midnight(*arguments):
        yield from (
            (job, dataclasses.replace(trace, prompt_ids=days[:])) for job, trace in generate(*arguments)
        )
        days[0] = 26

    monkeypatch.setattr(session, "generate", until_midnight)
    assert harness.check(model, reference="steady", candidate="steady")


def test_an_entry_point_cannot_pose_as_vllm(installed, weighted, tmp_path):
    plan = make_plan(Options(weighted, candidate="vllm"), tmp_path)
    assert type(plan.candidate.engine).__name__ == "VllmEngine"


def test_a_plan_and_its_options_are_frozen(weighted, tmp_path):
    options = Options(weighted, engine_args={"max_num_seqs": 2})
    plan = make_plan(options, tmp_path)
    for owner, name in ((plan, "jobs"), (plan.options, "dtype"), (plan.candidate, "dtype")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)
    assert plan.retry(plan.jobs[:1], enforce_eager=True).candidate.engine_args == {
        "max_num_seqs": 2,
        "enforce_eager": True,
    }
    assert (plan.candidate.engine_args, plan.reference.engine_args) == ({"max_num_seqs": 2}, {})


@pytest.mark.parametrize(("reference", "dtype"), [("hf", "float32"), ("vllm", "bfloat16")])
def test_16_bit_noise_is_planned_against_float32(weighted, tmp_path, reference, dtype):
    plan = make_plan(Options(weighted, reference=reference, dtype="bf16"), tmp_path)
    assert (plan.reference.dtype, plan.float32_reference == plan.reference) == (dtype, reference == "hf")
    assert (plan.float32_reference.dtype, plan.low_precision_reference.dtype) == ("float32", "bfloat16")


def test_a_guessed_encoding_is_in_the_plans_notes(weighted, tmp_path):
    (tmp_path / "a.txt").write_bytes("Opisz drogę z Łodzi do Gdańska.".encode("cp1250"))
    assert "was guessed" in make_plan(Options(weighted, cases=tmp_path / "a.txt"), tmp_path).notes[0]


def test_every_option_has_a_flag_and_every_media_field_a_medium():
    assert {item.name for item in dataclasses.fields(Options)} - set(FLAGS) == {"model", "sanitizer"}
    given = given_options({"engine_args": ["a=1"], "size_factors": "0.5,1", "explain": False, "only": ()})
    assert Options("m", **given).command() == "vllm-parity check m --size-factors 0.5,1 --engine-arg a=1"
    assert [medium.field for medium in MEDIA.values()] == list(MEDIA_FIELDS)


@pytest.mark.parametrize("name", ["candidate_model", "cases", "candidate", "reference", "revision", "suite"])
def test_an_option_that_a_shell_left_empty_is_refused(name):
    with pytest.raises(harness.InputError, match="is empty"):
        Options("model", **{name: ""})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"revision": "v2"}, "is a folder, so it has no revision"),
        ({"engine_args": {"revision": "v2"}}, "is a folder, so it has no revision"),
        ({"candidate": DATA / "recording-format-1.parity", "candidate_model": "other"}, "cannot change that"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(weighted, options, words):
    with pytest.raises(harness.InputError, match=words):
        harness.check(weighted, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidate": "hf", "engine_args": {"block_size": 8}}, "--engine-arg block_size was set aside"),
        ({"processor_args": {"size": 8}}, "--processor-arg was set aside"),
        ({"size_factors": [0.5]}, "--size-factors was set aside"),
        (
            {"images": [harness.IMAGE_ASSETS[0]], "prompts": ["a"], "size_factors": []},
            "images were set aside",
        ),
        (
            {"engine_args": {"override_generation_config": {"top_k": 3}}},
            "override_generation_config were not",
        ),
    ],
)
def test_an_option_that_reaches_neither_side_is_said_to_be_set_aside(weighted, tmp_path, options, words):
    assert words in " ".join(make_plan(Options(weighted, **options), tmp_path).notes)
    assert not make_plan(Options(weighted), tmp_path).notes


@pytest.mark.parametrize("end", ["<|end|>", {"content": "<|end|>"}])
def test_a_server_gets_a_note_on_an_end_token_that_only_the_tokenizer_has(weighted, tmp_path, end):
    model = shutil.copytree(weighted, tmp_path / "other")
    ids = write_tokenizer(model, special=["<|end|>"]).ids
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ids["</s>"]}))
    own = Checkpoint("m", model)
    server = SimpleNamespace(checkpoint=own, engine_args={}, can=lambda _: False)
    assert "also stops at the tokenizer's '<|end|>'" in " ".join(generation_notes(own, server))


def test_the_candidates_own_generation_config_gets_a_note(weighted, tmp_path):
    other = shutil.copytree(weighted, tmp_path / "other")
    (other / "generation_config.json").write_text('{"temperature": 0.2, "do_sample": true}')
    notes = make_plan(Options(weighted, candidate_model=other), tmp_path).notes
    assert "differs in do_sample, temperature" in " ".join(notes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"revision": "a"}, [("m", "a")]),
        ({"engine_args": {"revision": "b"}}, [("m", "b")]),
        ({"revision": "a", "engine_args": {"revision": "b"}}, [("m", "a"), ("m", "b")]),
        ({"revision": "a", "candidate_model": "c"}, [("m", "a"), ("c", None)]),
        ({"engine_args": {"revision": "b"}, "candidate_model": "c"}, [("m", None), ("c", "b")]),
    ],
)
def test_a_revision_reaches_the_checkpoints_that_it_is_for(model, monkeypatch, options, expected):
    asked = []

    def find(name, revision, **_):
        asked.append((name, revision))
        return Checkpoint(name, model)

    monkeypatch.setattr(sides, "find_checkpoint", find)
    sides.find_families(Options("m", **options))
    assert asked == expected


def test_an_answer_is_scored_and_its_question_is_also_generated_from(weighted, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWhat is 6 times 7?,Forty-two.\nAnd 2 times 2?,\n")
    jobs = make_plan(Options(weighted, cases=tmp_path / "a.csv"), tmp_path).jobs
    assert [(job.request.prompt, job.request.scoring.answer) for job in jobs] == [
        ("What is 6 times 7?", "Forty-two."),
        ("And 2 times 2?", None),
        ("What is 6 times 7?", None),
    ]
    notes = []
    assert as_recorded(list(jobs), jobs[:2], notes) == list(jobs[:2])
    assert "Record it again" in notes[0]


@pytest.mark.parametrize(("volume", "is_swapped"), [(1.0, True), (0.9, False)])
def test_a_clip_that_another_resampler_made_still_matches_its_recording(tmp_path, volume, is_swapped):
    samples, rate = soundfile.read(DATA / "clip-22050.wav")
    stored = prepare_audio(DATA / "clip-as-recorded-format-1.wav", tmp_path)
    fresh = prepare_audio((np.float32(volume) * samples, rate), tmp_path)
    recorded, asked = ([Job(0, "clip", Request(prompt="", audio=[str(path)]))] for path in (stored, fresh))
    notes = []
    assert stored != fresh
    assert (as_recorded(asked, recorded, notes) == recorded) == bool(notes) == is_swapped
