"""What only a real GPU can show of the triton backend."""

import numpy as np
import pytest
import torch

from ringmill import SamplingParams
from ringmill.actors.executor.backends.gpu.copies import copy_rows
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.kernels import overlap
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.random_models import shape, write_random_model
from support import oracle
from support.real_shapes import SHAPES
from support.rig import open_rig
from support.triton_backend import GPU, SMALL, TRITON, config_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(not GPU, reason="there is no CUDA device"),
]

# Two layers of Qwen3-0.6B, whose kernels fill the device.
REAL_WIDTH = shape("qwen3", 32768, 1024, 3072, 2, 16, 8, 128, tie_word_embeddings=True)


@pytest.mark.kernels
def test_a_decode_step_never_synchronises(tiny):
    with open_rig(tiny, **SMALL) as rig:
        torch.cuda.set_sync_debug_mode("error")
        try:
            (result,) = rig.generate([[5, 6]], SamplingParams(temperature=0, ignore_eos=True, logprobs=20))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    oracle.assert_greedy(tiny, result)


def test_overlapping_kernels_changes_no_bit(tmp_path, monkeypatch):
    write_random_model(folder := tmp_path / "model", REAL_WIDTH)
    prompts = oracle.random_prompts([3000, 5, 130, 700])
    lengths = [300, 20, 40, 60]  # The first ends up alone, on the kernels for one row.

    def logprobs():
        with open_rig(folder, device="cuda", max_num_seqs=4, max_model_len=4096) as rig:
            requests = [
                rig.submit([prompt], SamplingParams(max_tokens=length, ignore_eos=True, logprobs=5, seed=1))
                for prompt, length in zip(prompts, lengths, strict=True)
            ]
            rig.run_dry()
            return np.concatenate([each.result(0).outputs[0].logprobs.column_values for each in requests])

    overlapped = logprobs()
    monkeypatch.setattr(overlap, "launch_options", lambda: {"OVERLAP": False})
    assert len(overlapped) == sum(lengths)
    np.testing.assert_array_equal(overlapped, logprobs())


@pytest.mark.kernels
def test_a_long_context_among_many_rows_equals_transformers(tmp_path):
    write_random_model(folder := tmp_path / "model", REAL_WIDTH)
    prompts = oracle.random_prompts([5000, *range(2, 400, 10)])
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    with open_rig(folder, **TRITON, max_model_len=8192, kv_cache_memory_bytes="1GiB") as rig:
        results = rig.generate(prompts, params)
    for prompt, result in list(zip(prompts, results, strict=True))[::10]:
        (output,) = result.outputs
        expected = oracle.next_logprobs(folder, prompt, output.token_ids).max(1)
        np.testing.assert_allclose(output.logprobs.sampled, expected, atol=1e-3)


def test_a_block_is_copied_past_two_billion_values():
    width = 2**30 + 64
    memory = torch.zeros(3, width, dtype=torch.int8, device="cuda")
    memory[1, -16:] = 7
    copy_rows(Transfers("cuda"), memory, np.int32([[1, 2]]))
    assert memory[:, -17:].tolist() == [[0] * 17, [0] + [7] * 16, [0] + [7] * 16]


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(
    "name", ["gemma4-e2b", "qwen3.5-35b-a3b", "lfm2-8b-a1b", "gpt-oss-20b", "bert-large"]
)
def test_each_operation_equals_the_reference_in_bfloat16_at_real_widths(tiny, tmp_path, name, quantization):
    """The vocabulary and the experts are cut down, since the reference holds them all in float32."""
    smaller = {"vocab_size": 300, "num_experts": 9, "num_local_experts": 9, "max_position_embeddings": 1024}
    write_random_model(folder := tmp_path / "model", SHAPES[name] | smaller)
    config = config_of(tiny, **SMALL | {"dtype": "bfloat16", "quantization": quantization})
    errors = operation_errors(folder, config)
    # Gemma 4 does not scale its queries, so the rounding of random keys alone moves its attention by 5%.
    unquantized = 0.1 if name == "gemma4-e2b" else 0.05
    assert max(errors.values()) < (0.2 if quantization else unquantized), errors
