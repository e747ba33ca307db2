"""What the triton backend refuses, how it is sized, and that it compiles for GPUs that are not here."""

import json
import subprocess
import sys

import pytest

import ringmill
from ringmill import StartupError
from ringmill.actors.config import MemoryProfile
from ringmill.loading import devices
from support.live import ENVIRONMENT
from support.rig import open_rig
from support.triton_backend import GPU, NOT_ON_TRITON, SMALL, config_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("variant", "missing"), NOT_ON_TRITON.items())
def test_a_family_that_needs_other_kernels_is_refused_by_name(checkpoint, variant, missing):
    with pytest.raises(StartupError, match=f"triton backend lacks .*{missing}.*--backend torch"):
        config_of(checkpoint(variant), **SMALL)


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 99), (90, 227)])
def test_every_kernel_compiles_in_bfloat16_within_shared_memory(capability, kibibytes):
    """sm_80's code must also fit sm_86 and sm_89, which have the least."""
    command = [sys.executable, "-m", "support.compile_for_gpu", str(capability)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    )
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    layer_kernels = {"embed", "norm", "activate", "multiply_row", "multiply_grouped"}
    attention_kernels = {"rotate", "attend", "merge", "copy_blocks"}
    assert shared.keys() == layer_kernels | attention_kernels | {"adjust_logits", "draw", "rank_candidates"}
    assert 0 < max(shared.values()) <= kibibytes * 1024


@pytest.mark.skipif(GPU, reason="there is a CUDA device")
@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda"}, "torch finds no GPU"), ({"backend": "triton"}, "--device cpu --dtype float32")],
)
def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        ringmill.LLM(tiny, **options)


def test_a_missing_triton_is_a_clear_error(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(StartupError, match="cuda extra"), open_rig(tiny, **SMALL):
        pass


def test_kv_memory_is_what_the_share_of_the_gpu_leaves(tiny, monkeypatch, caplog):
    gib = 1 << 30
    profile = MemoryProfile(found=True, total=8 * gib, free=5 * gib, taken=3 * gib)
    monkeypatch.setattr(devices, "may_have_a_gpu", lambda: True)
    monkeypatch.setattr(devices, "profile_gpu_memory", lambda config: profile)
    config = config_of(tiny, gpu_memory_utilization=0.5, max_num_seqs=20_000)
    assert (config.backend, config.dtype) == ("triton", "bfloat16")
    assert config.blocks == gib // (config.block_size * config.kv_bytes_per_token)
    assert "never run on a GPU" in caplog.text
    with pytest.raises(StartupError, match=r"Too little GPU memory.*allows 2.0 GiB"):
        config_of(tiny, gpu_memory_utilization=0.25)
