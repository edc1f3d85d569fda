"""What vLLM's own tests ask of the runners beyond greedy text: `llm`, keywords, pooling and forks."""

import os

import pytest

from harness import EngineError, InputError, check_embeddings_close, check_logprobs_close, check_outputs_equal

NAMES = {"name_0": "hf", "name_1": "vllm"}
PROMPTS = ["The tide", "Once upon a time"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def worker_id(runner):
    """Asked in a way that does not count as a change."""
    runner.generate_greedy(["a"], 1)
    return runner._session.worker.log


def test_llm_reads_the_engine_and_only_a_change_keeps_it_from_the_next_test(vllm_runner, llama):
    with vllm_runner(model_name=llama) as model:
        config, first = model.llm.llm_engine.model_config, worker_id(model)
        assert "LlamaForCausalLM" in config.architectures
        assert isinstance(config.architectures, list)
        assert not config.using_transformers_backend()
        assert not hasattr(config, "no_such_setting")
        [(beams, _)] = model.generate_beam_search(["The tide"], 2, 3)
        assert len(set(map(tuple, beams))) == 2
    assert config.hf_config.get_text_config().num_hidden_layers == 4
    with vllm_runner(llama) as model:
        assert worker_id(model) == first
        overrides = model.llm.model_config.override_generation_config
        model.llm.model_config.override_generation_config["top_k"] = 3
        assert (len(overrides), dict(overrides)) == (1, {"top_k": 3})
        assert model.collective_rpc(lambda worker: worker.rank) == [0]
        with pytest.raises(EngineError, match="vocabulary") as raised:
            model.generate_greedy([[10**6]], 2, use_tqdm=False)
    assert "VLLMValidationError" in str(raised.value)
    with pytest.raises(InputError, match="closed"):
        len(overrides)
    with vllm_runner(llama) as model:
        assert worker_id(model) != first
        assert not model.llm.model_config.override_generation_config


@pytest.mark.extended
def test_both_ways_to_each_engine_give_the_same(hf_runner, vllm_runner, llava, image_assets):
    from transformers import AutoModelForImageTextToText

    prompts, images = ["<image>What is it?", "Hello"], [image_assets[0].pil_image.convert("RGBA"), None]
    outputs, whole = [], []
    with vllm_runner(llava) as model:
        for keywords in ({}, {"use_tqdm": False}):
            outputs.append(model.generate_greedy_logprobs(prompts, 6, 5, images=images, **keywords))
            whole.append(model.generate_greedy(prompts, 6, images=images, **keywords))
    check_outputs_equal(outputs_0_lst=whole[0], outputs_1_lst=whole[1], **NAMES)
    for auto_cls in (None, AutoModelForImageTextToText):
        with hf_runner(llava, auto_cls=auto_cls) as model:
            outputs.append(model.generate_greedy_logprobs_limit(prompts, 6, 5, images=images))
            assert [ids for ids, _ in model.generate_greedy(prompts, 6, images)] == [i for i, _ in whole[0]]
    for other in outputs[1:]:
        assert [output.token_ids for output in other] == [output.token_ids for output in outputs[0]]
        check_logprobs_close(
            outputs_0_lst=outputs[0], outputs_1_lst=other, atol=1e-3, warn_on_mismatch=False, **NAMES
        )


@pytest.mark.extended
def test_prompt_embeddings_beams_perplexity_and_a_generate_of_the_tests_own(hf_runner, vllm_runner, llama):
    import torch

    with hf_runner(llama) as model, torch.no_grad():
        embeddings = model.get_prompt_embeddings(PROMPTS)
        ours, beams = (
            model.generate_greedy_logprobs_limit(PROMPTS, 6, 5),
            model.generate_beam_search(PROMPTS, 2, 3),
        )
        [inputs] = model.get_inputs(PROMPTS[:1])
        loss = model.model(**model.wrap_device(inputs), labels=inputs["input_ids"]).loss
        generate = model.model.generate
        model.model.generate = lambda output_logits, **rest: generate(**rest)
        from_states = model.generate_greedy_logprobs_limit(PROMPTS, 6, 5)
    check_logprobs_close(outputs_0_lst=ours, outputs_1_lst=from_states, atol=1e-3, **NAMES)
    with vllm_runner(llama, enable_prompt_embeds=True, max_model_len=40) as model:
        theirs = model.generate_greedy_logprobs(embeddings, 6, 5)
        assert [ids for ids, _ in model.generate_beam_search(PROMPTS, 2, 3)] == [ids for ids, _ in beams]
        assert model.generate_prompt_perplexity(PROMPTS[:1]) == [pytest.approx(loss.exp().item(), rel=1e-3)]
        assert len(model.generate_greedy(PROMPTS, 100)[0][0]) <= 40
    check_logprobs_close(outputs_0_lst=ours, outputs_1_lst=theirs, atol=1e-3, warn_on_mismatch=False, **NAMES)


@pytest.mark.extended
def test_a_runner_that_asks_for_prefix_caching_keeps_its_cache_but_inherits_none(vllm_runner, llama):
    from vllm import SamplingParams

    prompt, greedy = "word " * 80, SamplingParams(temperature=0, max_tokens=1)
    for _ in range(2):
        with vllm_runner(llama, enable_prefix_caching=True) as model:
            assert model.llm.generate(prompt, greedy)[0].num_cached_tokens == 0
            model.generate_greedy(["other " * 80], 1)
            assert model.llm.generate(prompt, greedy)[0].num_cached_tokens > 0
            assert not model._session.patched


@pytest.mark.extended
def test_variables_reach_vllm_and_a_start_that_fails_raises_vllms_class(vllm_runner, llama, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_PARITY_TEST_WORD", "set")
        model = vllm_runner(llama)
    with model:
        first = worker_id(model)
        model.generate_greedy_logprobs(PROMPTS, 1, 30)
        assert worker_id(model) != first
        assert model.collective_rpc(lambda _: os.environ.get("VLLM_PARITY_TEST_WORD")) == ["set"]
    with pytest.raises(ValueError, match="max_model_len") as raised:
        vllm_runner(llama, max_model_len=10**7)
    assert isinstance(raised.value, EngineError)


@pytest.mark.extended
def test_embeddings_with_an_argument_that_is_an_object(hf_runner, vllm_runner):
    from vllm.config import PoolerConfig

    with hf_runner(EMBEDDER, is_sentence_transformer=True) as model:
        ours = model.encode(PROMPTS)
    with vllm_runner(EMBEDDER, runner="pooling") as model:
        check_embeddings_close(
            embeddings_0_lst=ours, embeddings_1_lst=model.embed(PROMPTS), tol=1e-5, **NAMES
        )
        assert model.score(*PROMPTS) == [pytest.approx(ours[0] @ ours[1], abs=1e-4)]
    with vllm_runner(EMBEDDER, pooler_config=PoolerConfig(task="token_embed")) as model:
        assert [tuple(rows.shape) for rows in model.token_embed(PROMPTS)] == [(4, 384), (6, 384)]


@pytest.mark.extended
def test_a_reranker_and_a_tagger(hf_runner, vllm_runner):
    from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

    reranker, tagger = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
    with hf_runner(reranker, is_cross_encoder=True) as model:
        scores = model.predict([PROMPTS]).tolist()
    with hf_runner(reranker, auto_cls=AutoModelForSequenceClassification) as model:
        model.config.problem_type = "regression"
        [logit] = model.classify(PROMPTS[:1])
    with vllm_runner(reranker, runner="pooling") as model:
        assert model.score(*PROMPTS) == pytest.approx(scores, abs=1e-3)
        assert model.classify(PROMPTS[:1]) == [pytest.approx(logit, abs=1e-3)]
    with hf_runner(tagger, auto_cls=AutoModelForTokenClassification) as model:
        labels = model.model(**model.get_inputs(["Ada lives in Paris"])[0]).logits[0].softmax(-1)
    with vllm_runner(tagger) as model:
        assert (model.token_classify(["Ada lives in Paris"])[0] - labels).abs().max() < 1e-4
