"""What the triton backend refuses, how it is sized, and that it compiles for GPUs that are not here."""

import json
import subprocess
import sys
import sysconfig

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from msgspec.structs import replace

import ringmill
from ringmill import StartupError
from ringmill.actors.config import MemoryProfile
from ringmill.actors.executor import memory_profile
from ringmill.loading import devices
from ringmill.loading.division import divide_memory
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support.checkpoints import save_checkpoint
from support.gguf_files import AS_LLAMA_CPP_ASSUMES, write_gguf
from support.layouts import LAYOUTS
from support.live import ENVIRONMENT
from support.real_shapes import SHAPES
from support.rig import open_rig
from support.triton_backend import GPU, SMALL, config_of

pytestmark = pytest.mark.slow


GIB = 1 << 30
# Between them these take every kernel, the widest heads, a table of levels, and scales of three types.
COMPILED_USUALLY = [
    "sampling",
    "gemma4-31b",
    "qwen3.5-35b-a3b",
    "qwen3-8b+adapters",
    "bert-large+int4",
    "MXFP4",
    "W8A8",
]
COMPILED_TOO = [*SHAPES, *LAYOUTS, "qwen3-8b+int4", "gemma4-e2b+int4", "gpt-oss-20b+int4+adapters"]
KERNELS = {
    *("look_up", "norm", "activate", "multiply_row", "multiply", "route", "shrink", "expand"),
    *("rotate", "attend", "merge", "copy_rows", "convolve", "keep_history", "delta_rule", "norm_and_gate"),
    *("adjust_logits", "draw", "rank_candidates"),
}


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 99), (90, 227)])
@pytest.mark.parametrize(
    "more", [[], pytest.param(COMPILED_TOO, marks=pytest.mark.exhaustive)], ids=["usual", "all"]
)
def test_every_kernel_compiles_in_bfloat16_at_real_sizes_within_shared_memory(capability, kibibytes, more):
    """sm_80's code must also fit sm_86 and sm_89, which have the least."""
    command = [sys.executable, "-m", "support.compile_for_gpu", str(capability), *COMPILED_USUALLY, *more]
    done = subprocess.run(
        command, capture_output=True, text=True, env=ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    )
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert shared.keys() == KERNELS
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


@pytest.fixture
def roomy_gpu(monkeypatch):
    """The front believes that there is one, with 8 GiB of which the engine has taken 3."""
    profile = MemoryProfile(found=True, total=8 * GIB, free=5 * GIB, taken=3 * GIB)
    monkeypatch.setattr(devices, "may_have_a_gpu", lambda: True)
    monkeypatch.setattr(devices, "profile_gpu_memory", lambda config: profile)


@pytest.fixture
def profile_on(monkeypatch):
    """Profiles the memory of a GPU of some compute capability, as far as the loading of weights."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (GIB, GIB))
    monkeypatch.setattr(memory_profile, "allocate_all_but_kv", lambda config: None)

    def profile(capability, folder):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        config = replace(config_of(folder, device="cpu"), backend="triton", device="cuda", dtype="bfloat16")
        return memory_profile.profile_memory(config)

    return profile


def test_a_missing_c_compiler_or_header_is_named_before_any_weights_load(
    tiny, profile_on, monkeypatch, tmp_path
):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    assert profile_on((9, 0), tiny).found

    monkeypatch.setattr(memory_profile, "allocate_all_but_kv", lambda config: pytest.fail("It loaded them."))
    (tmp_path / "Python.h").unlink()
    with pytest.raises(StartupError, match=r"Python\.h.*python3-dev"):
        profile_on((9, 0), tiny)
    monkeypatch.delenv("CC")
    with pytest.raises(StartupError, match="needs a C compiler at run time, and there is no gcc or clang"):
        profile_on((9, 0), tiny)


@pytest.mark.parametrize(
    ("variant", "cure"), [("llama", "float16"), ("gemma3", "float32"), ("gemma4", "float32")]
)
def test_a_gpu_without_bfloat16_is_advised_a_type_that_the_model_survives(
    checkpoint, profile_on, variant, cure
):
    with pytest.raises(StartupError, match=f"Tesla T4 has no bfloat16.*--dtype {cure}"):
        profile_on((7, 5), checkpoint(variant))


@pytest.mark.parametrize(("variant", "dtype"), [("llama", "float16"), ("gemma3", "bfloat16")])
def test_gemma_gets_float16_only_if_asked_and_then_with_a_warning(
    tmp_path, roomy_gpu, caplog, variant, dtype
):
    folder = save_checkpoint(tmp_path, variant, **AS_LLAMA_CPP_ASSUMES.get(variant, {}))
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: Type.F16)
    assert config_of(path).dtype == dtype
    assert "overflow" not in caplog.text
    config_of(path, dtype="float16")
    assert ("overflow in float16" in caplog.text) == (variant == "gemma3")


def test_every_kind_of_model_goes_to_the_gpu_but_one_that_is_only_asked_to_be_rounded(
    checkpoint, pooler, roomy_gpu
):
    tiny = checkpoint("llama")
    on_the_gpu = [
        config_of(checkpoint("qwen3.5-moe")),
        config_of(pooler("bert")),
        config_of(tiny, enable_lora=True),
        config_of(tiny, draft_model=tiny).draft,
        config_of(tiny, quantization="int4", device="cuda"),
        config_of(tiny, quantization="int8", backend="triton"),
    ]
    assert {(config.backend, config.device) for config in on_the_gpu} == {("triton", "cuda")}
    assert config_of(tiny, quantization="int8").backend == "cpu"


def test_kv_memory_is_what_the_share_of_the_gpu_leaves(tiny, roomy_gpu, caplog):
    config = config_of(tiny, gpu_memory_utilization=0.5, max_num_seqs=20_000)
    assert (config.backend, config.dtype) == ("triton", "bfloat16")
    assert config.blocks == GIB // (config.block_size * config.kv_bytes_per_token)
    assert "never run on a GPU" in caplog.text
    with pytest.raises(StartupError, match=r"Too little GPU memory.*allows 2.0 GiB"):
        config_of(tiny, gpu_memory_utilization=0.25)


def test_models_with_one_share_divide_it_and_an_embedder_takes_only_what_it_needs(
    tiny, pooler, roomy_gpu, monkeypatch
):
    profile = MemoryProfile(found=True, total=8 * GIB, free=7 * GIB, taken=GIB)
    monkeypatch.setattr(devices, "profile_gpu_memory", lambda config: profile)

    def divided(*shares):
        folders = [tiny, pooler("qwen3"), tiny]
        options = (EngineOptions(gpu_memory_utilization=share, max_num_seqs=60_000) for share in shares)
        models = [Model.load(str(folder), each, print) for folder, each in zip(folders, options, strict=True)]
        return [model.config.kv_bytes for model in divide_memory(models, 100 * GIB)]

    chat, embedder, other_chat = divided(0.5, 0.5, 0.5)
    assert chat == pytest.approx(other_chat, abs=1)
    assert embedder < chat / 10
    assert chat + embedder + other_chat == GIB
    assert divided(0.25, 0.25, 0.5)[::2] == [GIB, 3 * GIB]
    with pytest.raises(StartupError, match="would take 150% of the GPU's memory"):
        divided(0.4, 0.5, 0.6)
    with pytest.raises(StartupError, match=r"3 models and their steps take 3\.0 GiB"):
        divided(0.35, 0.35, 0.35)


@pytest.mark.skipif(GPU, reason="the other tests' servers make real profiles")
@pytest.mark.parametrize("pools", [False, True])
def test_a_profile_holds_all_that_the_engine_will_and_reads_no_weights(checkpoint, pooler, pools):
    options = {"max_model_len": None} if pools else {"enable_lora": True, "quantization": "int4"}
    config = config_of(pooler("bert") if pools else checkpoint("qwen3.5-moe"), **SMALL | options)
    model = memory_profile.allocate_all_but_kv(replace(config, blocks=1, states=0)).model
    matrices = [tensor for tensor in model.storage.tensors._parameters if tensor.ndim == 3]
    assert matrices
    assert not any(tensor.any() for tensor in matrices)
    assert len(model.graphs) == (1 if pools else 8)
