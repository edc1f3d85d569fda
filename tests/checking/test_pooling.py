"""Planning and judging a check of a pooling model, with no engine."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness.checking.plan import make_plan
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.hub_files import wanted_files
from harness.checkpoints.tasks import engine_task
from harness.core.errors import InputError
from harness.core.evidence import CaseNoise, Evidence, Noise, Observation, Pair, Terms
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Pool, Request
from harness.core.result import Setup
from harness.core.trace import Pooled, Trace
from harness.engines.local.capacity import Capacity
from harness.report.stored import read_result
from harness.report.worded import result_of

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
LIBRARY = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode": "mean"},
    "sentence_bert_config.json": {"max_seq_length": 128},
    "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
}
ONE_LABEL = {"id2label": {"0": "score"}}


@pytest.fixture
def checkpoint(tmp_path):
    def write(architecture, files=None, **config):
        config = {
            "architectures": [architecture],
            "model_type": "bert",
            "max_position_embeddings": 512,
            **config,
        }
        for name, content in {"config.json": config, "model.safetensors": {}, **(files or {})}.items():
            (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "model" / name).write_text(json.dumps(content))
        return Checkpoint(str(tmp_path / "model"), tmp_path / "model")

    return write


def plan_for(checkpoint, **options):
    return make_plan(Options(checkpoint.name, **options), checkpoint.folder.parent)


def told_to_vllm(plan):
    loading = plan.candidate.engine.load_arguments(plan.candidate, Capacity())
    return loading["sizing"]["arguments"] | loading["arguments"]


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("BertModel", {}, "embed"),
        ("RobertaForMaskedLM", {}, "embed"),
        ("Qwen3ForCausalLM", LIBRARY, "embed"),
        ("LlamaForSequenceClassification", {}, "classify"),
        ("BertForTokenClassification", {}, "token-classify"),
        ("GPT2LMHeadModel", {}, "generate"),
        ("ChatGLMModel", {}, "generate"),
        ("UnheardOfModel", {"generation_config.json": {"eos_token_id": 2}}, "generate"),
    ],
)
def test_the_task_is_told_from_the_checkpoint(checkpoint, architecture, files, task):
    assert engine_task(checkpoint(architecture, files)) == task


def test_vllm_is_left_to_read_the_checkpoint_for_itself(checkpoint):
    plan = plan_for(checkpoint("BertModel", LIBRARY))
    assert not {"max_model_len", "runner", "pooler_config"} & told_to_vllm(plan).keys()
    requests = {job.name: job.request for job in plan.jobs}
    assert requests["prompt query"].pooling.prefix == "q: "
    assert len(requests["beyond the length limit"].prompt.split()) > 128


def test_a_decoder_is_converted_only_when_asked(checkpoint):
    told = told_to_vllm(plan_for(checkpoint("LlamaForCausalLM", model_type="llama"), task="token-embed"))
    assert (told["runner"], told["pooler_config"]) == ("pooling", {"task": "token_embed"})


def test_a_classifier_with_one_label_is_given_pairs(checkpoint):
    plan = plan_for(checkpoint("BertForSequenceClassification", **ONE_LABEL))
    assert {job.request.pooling.task for job in plan.jobs} == {"score"}


def test_a_request_goes_as_written_and_a_plain_text_is_cut_on_both_sides(checkpoint, tmp_path):
    (path := tmp_path / "cases.jsonl").write_text(json.dumps({"input": "a " * 300}))
    plan = plan_for(checkpoint("BertModel", LIBRARY), prompts=["a " * 300], cases=path)
    assert [job.request.pooling.truncate_prompt_tokens for job in plan.jobs] == [-1, None]
    assert "truncate_prompt_tokens=-1" in plan.notes[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": 0.7}, "--temperature does not apply"),
        ({"max_tokens": 4}, "--max-tokens does not apply"),
        ({"inputs_only": True}, "--inputs-only does not apply"),
        ({"task": "embed"}, "no weights for the task embed"),
        ({"task": "generate"}, "no weights for the task generate"),
        ({"task": "score"}, "one label"),
        ({"task": "rerank"}, "no task 'rerank'"),
        ({"candidate": "http://127.0.0.1:1"}, "Give --dtype"),
    ],
)
def test_what_does_not_fit_is_refused(checkpoint, options, words):
    with pytest.raises(InputError, match=words):
        plan_for(checkpoint("BertForSequenceClassification"), **options)


def test_an_encoder_is_not_started_to_generate(checkpoint):
    with pytest.raises(InputError, match="Use --task embed"):
        plan_for(checkpoint("BertModel", LIBRARY), task="generate")


def test_a_modules_files_are_fetched_and_are_part_of_the_identity(checkpoint, tmp_path):
    kept = ["modules.json", "model.safetensors", "1_Pooling/config.json", "2_Dense/pytorch_model.bin"]
    assert wanted_files([*kept, "pytorch_model.bin", "onnx/config.json"], True, tmp_path) == kept
    before = checkpoint("BertModel", LIBRARY).identity
    assert (
        checkpoint("BertModel", LIBRARY | {"1_Pooling/config.json": {"pooling_mode": "cls"}}).identity
        != before
    )


def test_a_missing_module_is_named(checkpoint):
    with pytest.raises(InputError, match=r"1_Pooling/config\.json is missing"):
        plan_for(checkpoint("BertModel", {"modules.json": MODULES}))


VECTORS = np.random.default_rng(0).standard_normal((6, 16))


def evidence_of(reference, candidate, noise=1e-6, dtype="float32", documents=False, **pooling):
    pooling = {"task": "score" if documents else "embed", **pooling}
    observations = []
    for at, sides in enumerate(zip(reference, candidate, strict=True)):
        texts = {"prompt": "q", "document": str(at)} if documents else {"prompt": str(at)}
        job = Job(
            at,
            f"case {at}",
            Request(prompt=texts["prompt"], ask=Pool(**pooling, document=texts.get("document"))),
        )
        observations.append(Observation(job, Pair(*(Trace([at], pooled=Pooled.of(v)) for v in sides))))
    jobs = [seen.job for seen in observations]
    measured = Noise(dtype, {job.index: CaseNoise(noise, noise, 1) for job in jobs})
    sides = Setup("transformers"), Setup("vllm")
    return Evidence(Terms("m", "pooling", dtype=dtype), jobs, *sides, observations, measured)


def test_rounding_passes_and_its_figures_are_stored(tmp_path):
    evidence_of(VECTORS, VECTORS * (1 + 2e-6)).save(tmp_path / "evidence")
    result = result_of(Evidence.load(tmp_path / "evidence"))
    assert result.verdict == "equivalent"
    assert "nats" not in str(result)
    stored = read_result(json.loads(json.dumps(result.to_json())))
    assert (stored.pooling.rankings, stored.pooling.rankings_changed) == (6, 0)
    assert stored.cases[0].cosine == pytest.approx(1)


def test_a_scale_that_no_cosine_shows_is_a_difference():
    result = result_of(evidence_of(VECTORS, VECTORS * 1.001))
    assert (result.stage, result.pooling.least_cosine) == ("model", pytest.approx(1))
    assert "differ in scale" in result.findings[0].causes[0]


@pytest.mark.parametrize(
    ("wrong", "code"),
    [
        (VECTORS[3, :8], "pooled_shape"),
        (VECTORS[3] * np.nan, "pooled_not_finite"),
        (0 * VECTORS[3], "vector"),
    ],
)
def test_one_broken_output_is_found(wrong, code):
    result = result_of(evidence_of(VECTORS, [*VECTORS[:3], wrong, *VECTORS[4:]]))
    assert [(finding.case, finding.code) for finding in result.findings] == [(3, code)]
    assert "case 3" in str(result)


def test_a_fault_does_not_hide_behind_a_sure_label():
    ours, theirs = [[1, 1e-9], [1e-9, 1]], [[1, 2e-9], [1e-9, 1]]
    result = result_of(evidence_of(ours, theirs, task="classify", probabilities="softmax"))
    assert (result.stage, result.pooling.labels, result.pooling.labels_changed) == ("model", 2, 0)


def test_a_changed_order_of_documents_is_counted():
    result = result_of(evidence_of([3.0, 2.0, 1.0], [3.0, 1.0, 2.0], documents=True))
    assert (result.pooling.rankings, result.pooling.rankings_changed) == (1, 1)


@pytest.mark.parametrize(
    ("evidence", "words"),
    [
        (evidence_of([VECTORS[0]] * 4, [VECTORS[0]] * 4), "hardly depends on its input"),
        (evidence_of(0 * VECTORS, 0 * VECTORS), "hardly depends on its input"),
        (evidence_of(VECTORS[:1], VECTORS[:1]), "did not show"),
        (evidence_of(VECTORS, VECTORS, 0.2, "bfloat16"), "would hide a fault"),
        (evidence_of(VECTORS, [[]] * 6), "gave no output"),
        (replace(evidence_of(VECTORS, VECTORS), observations=[]), "not compared"),
    ],
)
def test_agreement_that_proves_nothing_is_no_pass(evidence, words):
    result = result_of(evidence)
    assert result.verdict == "error"
    assert words in result.errors[0]
