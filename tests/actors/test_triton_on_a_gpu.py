"""What only a real GPU can show of the triton backend."""

import numpy as np
import pytest
import torch

from ringmill import SamplingParams
from ringmill.actors.executor.backends.gpu.kernels import kv, overlap
from ringmill.tools.random_models import shape, write_random_model
from support import oracle
from support.rig import open_rig
from support.triton_backend import GPU, SMALL, TRITON

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(not GPU, reason="there is no CUDA device"),
]

# Two layers of Qwen3-0.6B, whose kernels fill the device.
REAL_WIDTH = shape("qwen3", 32768, 1024, 3072, 2, 16, 8, 128, tie_word_embeddings=True)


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


def test_a_block_is_copied_in_a_plane_of_more_than_two_billion_values():
    planes = torch.zeros(2, 2**31 + 64, dtype=torch.int8, device="cuda")
    planes[1, :16] = 7
    copies = torch.tensor([0, 2, 1], dtype=torch.int32, device="cuda")
    kv.copy_blocks[1, 2](planes, copies, planes.stride(0), 1, 16, 16)
    assert planes[1, :48].tolist() == [7] * 16 + [0] * 16 + [7] * 16
