"""The engine against transformers."""

import numpy as np
import pytest
import torch

import ringmill
from ringmill import SamplingParams
from support import oracle
from support.checkpoints import SMOL, VARIANTS
from support.live import figures, fingerprint
from support.rig import open_rig

RAGGED = [1, 2, 15, 16, 17, 33, 70, 130]


def greedy_with_all_logprobs(count):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=-1)


def assert_matches_transformers(folder, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        expected = oracle.next_logprobs(folder, prompt, output.token_ids)
        assert output.token_ids.tolist() == expected.argmax(1).tolist()
        listed = np.take_along_axis(expected, output.logprobs.top_ids.astype(np.int64), 1)
        np.testing.assert_allclose(output.logprobs.top_logprobs, listed, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_small_models_match_alone_ragged_chunked_and_preempted(checkpoint, variant, backend):
    folder, prompts, params = checkpoint(variant), oracle.random_prompts(RAGGED), greedy_with_all_logprobs(24)
    with open_rig(folder, backend=backend, max_logprobs=-1, enable_prefix_caching=False) as rig:
        alone = [rig.generate([prompt], params)[0] for prompt in prompts]
        together = rig.generate(prompts, params)
        kv_bytes = 200 * 4 * rig.engine.model.config.model.kv_values_per_token
    cramped = {"max_num_batched_tokens": 13, "block_size": 5, "kv_cache_memory_bytes": kv_bytes, "threads": 3}
    with open_rig(folder, backend=backend, max_logprobs=-1, **cramped) as rig:
        squeezed = rig.generate(prompts, params)
        assert rig.totals["preemptions"] > 0
    assert alone[4].outputs[0].token_ids.tolist() == oracle.greedy(folder, prompts[4], 24)
    for results in (alone, together, squeezed):
        assert_matches_transformers(folder, prompts, results)
        if backend == "cpu":
            assert list(map(fingerprint, results)) == list(map(fingerprint, alone))


@pytest.mark.parametrize("model", [*VARIANTS, SMOL])
def test_the_logits_themselves_match(checkpoint, model):
    folder = model if model == SMOL else checkpoint(model)
    (prompt,) = oracle.random_prompts([70])
    with open_rig(folder, max_num_batched_tokens=32) as rig:
        rig.generate([prompt], SamplingParams(max_tokens=1))
        ours = rig.executor._sampler._space.logits[0, : rig.engine.model.config.model.vocab_size]
    np.testing.assert_allclose(ours, oracle.logits(folder, prompt)[-1], atol=1e-3, rtol=0)


def test_smollm2_matches_alone_ragged_chunked_and_preempted():
    texts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        "Once upon a time, " * 9,
        "1, 2, 3, " * 4,
        "A",
    ]
    cramped = {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": 8 * 16 * 46080, "max_logprobs": -1}
    with ringmill.LLM(SMOL, **cramped) as llm:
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
    from ringmill.actors.checkpoint import converted, widened

    weights = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    assert (
        widened(converted(weights, dtype)).tolist()
        == torch.tensor(weights).to(getattr(torch, dtype)).tolist()
    )
    folder, prompts = checkpoint("qwen3"), oracle.random_prompts([9])
    with open_rig(folder, dtype=dtype) as rig:
        (result,) = rig.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    exact = oracle.next_logprobs(folder, prompts[0][:1], prompts[0][1:])[np.arange(8), prompts[0][1:]]
    assert 1e-5 < np.abs(result.prompt_logprobs.sampled[1:] - exact).max() < 0.2
