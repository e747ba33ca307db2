"""The engine against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ringmill
from ringmill import SamplingParams
from ringmill.actors.executor.backends.cpu.linear import RANGE_ROWS
from ringmill.actors.model.stored import converted, widened
from support import oracle
from support.checkpoints import SMOL, VARIANTS, save_checkpoint
from support.live import figures, fingerprint
from support.rig import open_rig

RAGGED = [1, 2, 15, 16, 17, 33, 70, 130]


def greedy_with_all_logprobs(count):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=-1)


def assert_matches_transformers(folder, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        assert result.prompt_token_ids.tolist() == list(prompt)
        oracle.assert_greedy(folder, result)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_small_models_match_alone_ragged_chunked_and_preempted(checkpoint, variant, backend):
    folder = checkpoint(variant)
    prompts = oracle.random_prompts(RAGGED)
    params = greedy_with_all_logprobs(24)
    options = {"backend": backend, "max_logprobs": -1, "max_model_len": 200, "max_num_seqs": 16}
    with open_rig(folder, enable_prefix_caching=False, **options) as rig:
        alone = [rig.generate([prompt], params)[0] for prompt in prompts]
        together = rig.generate(prompts, params)
        # Mistral keeps only its window.
        kv_bytes = (40 if variant == "mistral" else 200) * rig.engine.model.config.kv_bytes_per_token
    scarce = {"max_num_batched_tokens": 13, "block_size": 5, "kv_cache_memory_bytes": kv_bytes, "threads": 3}
    with open_rig(folder, **options, **scarce) as rig:
        preempted = rig.generate(prompts, params)
        assert rig.totals["preemptions"] > 0
        # The forks should start warm, but in so little memory the others may have evicted the snapshot.
        rig.generate(prompts[-1:], replace(params, max_tokens=1))
        (forked,) = rig.generate(prompts[-1:], replace(params, n=3))
        assert forked.cached_tokens > 0
    assert alone[4].outputs[0].token_ids.tolist() == oracle.greedy(folder, prompts[4], 24)
    last_fork = replace(forked, outputs=forked.outputs[-1:])
    assert len(forked.outputs) == 3
    assert_matches_transformers(folder, prompts, alone)
    for results in (together, preempted, [*alone[:-1], last_fork]):
        if backend == "cpu":
            assert list(map(fingerprint, results)) == list(map(fingerprint, alone))
        else:
            assert_matches_transformers(folder, prompts, results)


def test_longrope_takes_its_long_factors_from_the_context_whatever_a_sequence_has(checkpoint):
    folder = checkpoint("phi3")
    (prompt,) = oracle.random_prompts([300])
    with open_rig(folder) as rig:
        short, long = (
            rig.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))[0]
            for ids in (prompt[:50], prompt)
        )
    expected = oracle.next_logprobs(folder, prompt[:1], prompt[1:])[np.arange(299), prompt[1:]]
    np.testing.assert_allclose(long.prompt_logprobs.sampled[1:], expected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(short.prompt_logprobs.sampled[1:], expected[:49], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_gpt2_matches_on_its_real_weights():
    # Several tokens with the whole vocabulary would fill a ring, and a rig cannot wait.
    with open_rig("distilbert/distilgpt2", max_logprobs=-1, max_num_seqs=4, speculation="off") as rig:
        results = rig.generate(["The capital of France is", "One, two, " * 9], greedy_with_all_logprobs(12))
    assert_matches_transformers(
        "distilbert/distilgpt2", [result.prompt_token_ids for result in results], results
    )


@pytest.mark.parametrize(
    ("variant", "options", "tolerance"),
    [
        ("llama", {"quantization": "int8"}, 0.01),
        ("gpt2", {"quantization": "int8"}, 0.01),
        ("qwen3-moe", {"quantization": "int8"}, 0.03),
        # With a context over 256, longrope would use its long factors and transformers its short ones.
        ("phi3", {"quantization": "int4", "max_model_len": 200}, 0.1),
        ("gpt2", {"quantization": "int4"}, 0.1),  # Its positions are a table too.
        ("qwen3-moe", {"quantization": "int4"}, 0.2),
        ("mistral", {"kv_cache_dtype": "float16"}, 1e-4),
    ],
)
@pytest.mark.slow
def test_low_precision_results_stay_close_and_depend_on_the_request_alone(
    checkpoint, variant, options, tolerance
):
    folder = checkpoint(variant)
    prompts = oracle.random_prompts(RAGGED)
    params = greedy_with_all_logprobs(12)
    with open_rig(folder, max_logprobs=-1, threads=2, **options) as rig:
        together = rig.generate(prompts, params)
    with open_rig(
        folder, max_logprobs=-1, max_num_batched_tokens=11, block_size=5, threads=3, **options
    ) as rig:
        alone = [rig.generate([prompt], params)[0] for prompt in prompts]
    assert list(map(fingerprint, alone)) == list(map(fingerprint, together))
    assert 1e-7 < oracle.mean_divergence(folder, together) < tolerance


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_row_in_a_gemv_equals_the_same_row_in_a_tile(tmp_path, quantization):
    """Only wide matrices take the GEMV, and these end in a band that is not whole."""
    folder = save_checkpoint(tmp_path, "qwen3-moe", vocab_size=1100, moe_intermediate_size=530)
    prompts = oracle.random_prompts([1, 2, 3, 9])
    params = greedy_with_all_logprobs(4)
    with open_rig(folder, max_logprobs=-1, threads=1, quantization=quantization) as rig:
        together = list(map(fingerprint, rig.generate(prompts, params)))
        for count in (1, 2):
            assert list(map(fingerprint, rig.generate(prompts[:count], params))) == together[:count]


def test_an_expert_with_more_rows_than_one_range_holds_matches(checkpoint):
    folder = checkpoint("qwen3-moe")
    prompts = oracle.random_prompts([400, 400])
    with open_rig(folder, max_logprobs=-1, max_num_batched_tokens=800) as rig:
        experts = rig.engine.model.config.model.experts
        assert 800 * experts.chosen / experts.count > 2 * RANGE_ROWS
        results = rig.generate(prompts, greedy_with_all_logprobs(2))
    assert_matches_transformers(folder, prompts, results)


@pytest.mark.parametrize(("variant", "has_experts"), [("llama", False), ("qwen3-moe", True)])
def test_only_a_model_with_experts_sizes_their_stages(checkpoint, variant, has_experts):
    with open_rig(checkpoint(variant)) as rig:
        ops = rig.executor.runner.backend.ops
        ops._expert_extent.rows[0] = -1
        ops.resize(3)
        assert ops._expert_extent.rows[0] == (6 if has_experts else -1)


@pytest.mark.parametrize("model", [*VARIANTS, SMOL])
@pytest.mark.slow
def test_the_logits_themselves_match(checkpoint, model):
    folder = model if model == SMOL else checkpoint(model)
    (prompt,) = oracle.random_prompts([70])
    with open_rig(folder, max_num_batched_tokens=32, max_model_len=200) as rig:
        rig.generate([prompt], SamplingParams(max_tokens=1))
        ours = rig.executor._space.logits[0, : rig.engine.model.config.model.vocab_size]
    np.testing.assert_allclose(ours, oracle.logits(folder, prompt)[-1], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_smollm2_matches_alone_ragged_chunked_and_preempted():
    texts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        "Once upon a time, " * 9,
        "1, 2, 3, " * 4,
        "A",
    ]
    scarce = {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": 8 * 16 * 46080, "max_logprobs": -1}
    with ringmill.LLM(SMOL, **scarce) as llm:
        together = llm.generate(texts, greedy_with_all_logprobs(30), progress=False)
        assert figures(llm)["counters"]["preemptions"] > 0
        (alone,) = llm.generate(texts[0], greedy_with_all_logprobs(30), progress=False)
        (answer,) = llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
        )
    assert_matches_transformers(SMOL, [result.prompt_token_ids for result in together], together)
    assert alone.outputs[0].token_ids.tolist() == oracle.greedy(SMOL, alone.prompt_token_ids, 30)
    assert fingerprint(alone) == fingerprint(together[0])
    assert "Paris" in answer.outputs[0].text
    assert answer.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_rounds_weights_as_torch_does(checkpoint, dtype):
    # Random values almost never lie halfway between two others, where the even one must win.
    ties = [1 + odd / 2**bits for odd in (1, 3) for bits in (8, 11)]
    weights = np.array([*np.random.default_rng(0).normal(size=5000), *ties], np.float32)
    rounded_by_torch = torch.tensor(weights).to(getattr(torch, dtype))
    assert widened(converted(weights, dtype)).tolist() == rounded_by_torch.tolist()
    folder = checkpoint("qwen3")
    prompts = oracle.random_prompts([9])
    with open_rig(folder, dtype=dtype) as rig:
        (result,) = rig.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    exact = oracle.next_logprobs(folder, prompts[0][:1], prompts[0][1:])[np.arange(8), prompts[0][1:]]
    assert 1e-5 < np.abs(result.prompt_logprobs.sampled[1:] - exact).max() < 0.2
