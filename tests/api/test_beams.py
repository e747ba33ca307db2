"""Beam search, against transformers' generate."""

import numpy as np
import pytest
import torch
import transformers

from ringmill import RequestError, SamplingParams
from support import checkpoints, oracle
from support.live import fingerprint
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([37], seed=11)
BACKENDS = {
    "cpu": {},
    "triton": {
        "backend": "triton",
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "dtype": "float32",
        "max_num_seqs": 4,
        "enforce_eager": True,
    },
}


def beams(n, **fields):
    return SamplingParams(n=n, use_beam_search=True, **{"max_tokens": 10} | fields)


def assert_equal_to_transformers(result, folder, width, eos, **options):
    expected = oracle.generate(
        folder,
        PROMPT,
        **{"max_new_tokens": 10} | options,
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=eos,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    lengths = (expected.beam_indices >= 0).sum(1)
    sequences = [
        ids[len(PROMPT) :][:length].tolist() for ids, length in zip(expected.sequences, lengths, strict=True)
    ]
    assert [output.token_ids.tolist() for output in result.outputs] == sequences
    np.testing.assert_allclose(
        [output.score for output in result.outputs], expected.sequences_scores, rtol=1e-4
    )


def assert_logprobs_of_its_own_path(output, folder, k):
    expected = oracle.next_logprobs(folder, PROMPT, output.token_ids)
    own = expected[np.arange(len(output.token_ids)), output.token_ids]
    np.testing.assert_allclose(output.logprobs.sampled, own, atol=1e-3)
    assert output.logprobs.top_ids.tolist() == np.argsort(-expected)[:, :k].tolist()
    assert output.logprobs.ranks.tolist() == (1 + (expected > own[:, None]).sum(1)).tolist()


@pytest.fixture(scope="module")
def likely_ends(tiny):
    """Tokens that beams often take, so that searches end at many lengths."""
    sequences = oracle.generate(tiny, PROMPT, max_new_tokens=10, num_beams=40, num_return_sequences=40)
    return np.argsort(-np.bincount(sequences[:, len(PROMPT) + 1 :].flatten()))[[0, 2, 4, 6]].tolist()


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("width", [2, 5, 30])
def test_beams_equal_transformers(llm, tiny, likely_ends, width, length_penalty, early_stopping):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    (result,) = llm.generate(PROMPT, beams(width, stop_token_ids=likely_ends, **options))
    assert_equal_to_transformers(result, tiny, width, [checkpoints.EOS, *likely_ends], **options)


@pytest.mark.parametrize(
    ("variant", "backend"),
    [(variant, "cpu") for variant in checkpoints.VARIANTS]
    # These have states or windows, which each backend copies in its own way.
    + [(variant, "torch") for variant in ("lfm2-moe", "qwen3.5", "gemma4", "gpt-oss")],
)
def test_every_familys_beams_equal_transformers_cold_and_warm(checkpoint, variant, backend):
    folder = checkpoint(variant)
    # In a longer context, Phi-3 would use its long rope factors, where transformers uses the short ones.
    with open_rig(folder, backend=backend, max_model_len=200) as rig:
        cold, warm = (rig.generate([PROMPT], beams(5, max_tokens=30))[0] for _ in range(2))
    assert warm.cached_tokens > 0
    for result in (cold, warm):
        assert_equal_to_transformers(result, folder, 5, checkpoints.EOS, max_new_tokens=30)
    if backend == "cpu":
        assert fingerprint(warm) == fingerprint(cold)


def test_every_eos_id_of_the_model_ends_a_beam(tmp_path, likely_ends):
    folder = checkpoints.save_checkpoint(tmp_path, eos_token_id=likely_ends)
    with open_rig(folder) as rig:
        (result,) = rig.generate([PROMPT], beams(30, length_penalty=0))
    assert_equal_to_transformers(result, folder, 30, likely_ends, length_penalty=0.0)
    assert len({output.token_ids[-1] for output in result.outputs if output.finish_reason == "stop"}) > 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("mode", "length_penalty"), [("raw_logprobs", 1.5), ("processed_logprobs", 3.0)])
def test_hundreds_of_likely_eos_ids_leave_a_search_all_its_beams(
    tiny, tmp_path, backend, mode, length_penalty
):
    """The first step's 300 likeliest tokens are all EOS, which is more than its list of candidates holds."""
    eos = oracle.logits(tiny, PROMPT)[-1].topk(300).indices.tolist()
    folder = checkpoints.save_checkpoint(tmp_path, eos_token_id=eos)
    options = {"length_penalty": length_penalty, "early_stopping": "never"}
    params = beams(3, max_tokens=5, logprobs=2, logprobs_mode=mode, **options)
    with open_rig(folder, **BACKENDS[backend]) as rig:
        (result,) = rig.generate([PROMPT], params)
    assert_equal_to_transformers(result, folder, 3, eos, max_new_tokens=5, **options)
    assert any(output.finish_reason == "stop" for output in result.outputs)
    assert any(len(output.token_ids) > 1 for output in result.outputs)
    for output in result.outputs:
        assert_logprobs_of_its_own_path(output, folder, 2)


def test_the_widest_search_equals_transformers(llm, tiny):
    (result,) = llm.generate(PROMPT, beams(512, max_tokens=3, ignore_eos=True))
    expected = oracle.generate(
        tiny, PROMPT, max_new_tokens=3, num_beams=512, num_return_sequences=512, eos_token_id=None
    )
    assert {tuple(output.token_ids) for output in result.outputs} == set(
        map(tuple, expected[:, -3:].tolist())
    )


def test_penalties_min_tokens_and_processors_act_as_in_transformers(llm, tiny, likely_ends):
    fields = {
        "repetition_penalty": 1.4,
        "min_tokens": 4,
        "stop_token_ids": likely_ends[1:],
        "temperature": 0.1,
        "top_k": 1,
    }
    (result,) = llm.generate(PROMPT, beams(6, **fields, extra_args={"ban": likely_ends[:1]}))
    options = {"repetition_penalty": 1.4, "min_new_tokens": 4, "suppress_tokens": likely_ends[:1]}
    assert_equal_to_transformers(result, tiny, 6, [checkpoints.EOS, *likely_ends[1:]], **options)


def test_stop_strings_end_beams(llm, tiny, tokenizer):
    texts = [output.text for output in llm.generate(PROMPT, beams(8))[0].outputs]
    stop = next(
        text[at : at + 3] for text in texts for at in range(6, len(text)) if text[at : at + 3].isascii()
    )

    class Stop(transformers.StoppingCriteria):
        """Ends the beams whose text has the stop string."""

        def __call__(self, ids, scores):
            return torch.tensor([stop in tokenizer.decode(row[len(PROMPT) :].tolist()) for row in ids])

    (result,) = llm.generate(PROMPT, beams(8, stop=stop, length_penalty=0.5))
    assert_equal_to_transformers(
        result, tiny, 8, checkpoints.EOS, stopping_criteria=[Stop()], length_penalty=0.5
    )
    assert stop in [output.stop_reason for output in result.outputs]
    for output in result.outputs:
        assert output.text == tokenizer.decode(output.token_ids.tolist()).partition(stop)[0]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_each_beam_has_the_logprobs_of_its_own_path(llm, tiny, likely_ends, mode):
    (result,) = llm.generate(
        PROMPT, beams(7, logprobs=3, prompt_logprobs=0, logprobs_mode=mode, stop_token_ids=likely_ends)
    )
    assert len(result.prompt_logprobs) == len(PROMPT)
    assert len(result.outputs) == 7
    assert any((output.logprobs.ranks <= 3).any() for output in result.outputs)
    for output in result.outputs:
        assert_logprobs_of_its_own_path(output, tiny, 3)
        assert output.score == pytest.approx(output.logprobs.sampled.mean(), abs=1e-4)
        listed = np.flatnonzero(output.logprobs.ranks <= 3)
        own = output.logprobs.top_logprobs[listed, output.logprobs.ranks[listed] - 1]
        assert own.tolist() == output.logprobs.sampled[listed].tolist()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_search_shares_steps_and_survives_preemption(llm, tiny, backend):
    params = beams(4, max_tokens=30, ignore_eos=True, logprobs=1)
    with open_rig(tiny, backend=backend, kv_cache_memory_bytes=18 * 16 * 384) as rig:
        rig.submit(oracle.random_prompts([15] * 4), SamplingParams(max_tokens=56, ignore_eos=True))
        request = rig.submit([PROMPT], params)
        rig.run_dry()
        assert rig.totals["preemptions"] > 0
        assert rig.front.ports.counters.flight["rows"].max() == 8
    (alone,) = llm.generate(PROMPT, params)
    assert [output.text for output in request.result(0).outputs] == [output.text for output in alone.outputs]
    if backend == "cpu":
        assert fingerprint(request.result(0)) == fingerprint(alone)


def test_a_search_computes_its_prompt_once(tiny):
    with open_rig(tiny, enable_prefix_caching=False) as rig:
        rig.generate([PROMPT], beams(30, max_tokens=8, ignore_eos=True))
        assert rig.totals["tokens_computed"] == len(PROMPT) + 30 * 7


def test_a_width_that_cannot_fit_is_refused_with_the_numbers(tiny):
    with open_rig(tiny, max_num_seqs=20, kv_cache_memory_bytes=10 * 16 * 384) as rig:
        with pytest.raises(RequestError, match=r"width is 21, but only 20"):
            rig.submit([PROMPT], beams(21))
        with pytest.raises(RequestError, match=r"need 11 KV blocks, and there are 10"):
            rig.submit([PROMPT], beams(9))
        assert len(rig.generate([PROMPT], beams(8))[0].outputs) == 8
    with pytest.raises(RequestError, match="513; the limit is 512"):
        beams(513)


def test_a_search_is_in_every_step_that_it_shares(tiny):
    with open_rig(tiny) as rig:
        rig.submit([[5]], SamplingParams(max_tokens=10, ignore_eos=True))
        rig.submit([PROMPT], beams(3, ignore_eos=True))
        rig.run_dry()
        assert rig.totals["steps"] == 10
