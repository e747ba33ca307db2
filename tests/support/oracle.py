"""What transformers says, in float32."""

import functools

import numpy as np
import torch
import transformers


@functools.cache
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def logits(folder, ids):
    """Row i predicts the token after ids[i]."""
    return reference(folder)(torch.tensor([list(map(int, ids))]), use_cache=False).logits[0]


def next_logprobs(folder, prompt, generated):
    """Row i is the distribution that generated[i] was drawn from."""
    return logits(folder, [*prompt, *generated])[len(prompt) - 1 : -1].log_softmax(-1).numpy()


@torch.inference_mode()
def generate(folder, prompt, **options):
    ids = torch.tensor([list(map(int, prompt))])
    return reference(folder).generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)


def greedy(folder, prompt, count, **options):
    sequences = generate(folder, prompt, max_new_tokens=count, eos_token_id=None, **options)
    return sequences[0, len(prompt) :].tolist()


def random_prompts(lengths, seed=0, vocabulary=390):
    random = np.random.default_rng(seed)
    return [random.integers(3, vocabulary, length).tolist() for length in lengths]


def assert_greedy(folder, result):
    """Each output has transformers' greedy tokens, and its top logprobs within 1e-3."""
    assert result.outputs
    for output in result.outputs:
        assert output.logprobs.top_ids.size, "there are no tokens or no logprobs to compare"
        expected = next_logprobs(folder, result.prompt_token_ids, output.token_ids)
        assert output.token_ids.tolist() == expected.argmax(1).tolist()
        listed = np.take_along_axis(expected, output.logprobs.top_ids.astype(np.int64), 1)
        np.testing.assert_allclose(output.logprobs.top_logprobs, listed, atol=1e-3, rtol=0)


def mean_divergence(folder, results):
    """The mean KL divergence of results that list every token's logprob, from transformers."""
    divergences = []
    for result in results:
        (output,) = result.outputs
        expected = next_logprobs(folder, result.prompt_token_ids, output.token_ids)
        exact = np.take_along_axis(expected, output.logprobs.top_ids.astype(np.int64), 1)
        divergences += list(np.sum(np.exp(exact) * (exact - output.logprobs.top_logprobs), 1))
    return np.mean(divergences)
