"""The triton backend: in Triton's interpreter, compiled for GPUs that are not here, and on one that is."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import ringmill
from ringmill import SamplingParams, StartupError
from ringmill.actors.config import MemoryProfile
from ringmill.actors.executor.backends.gpu import runner
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.kernels import layers
from ringmill.loading import devices
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.tools.check import generations
from ringmill.tools.check.command import MODELS, SPREAD
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.random_models import write_random_model
from support import oracle, plugins
from support.checkpoints import EOS, VARIANTS
from support.live import ENVIRONMENT, open_server, run_command, wait_for
from support.marks import exhaustive_except
from support.rig import open_rig

pytestmark = pytest.mark.slow

GPU = torch.cuda.is_available()
TRITON = {"backend": "triton", "device": "cuda" if GPU else "cpu", "dtype": "float32"}
SMALL = TRITON | {"max_num_seqs": 16, "max_num_batched_tokens": 48, "max_model_len": 300}
NOT_ON_TRITON = {
    "lfm2": "short convolutions",
    "lfm2-moe": "chosen by sigmoid",
    "qwen3.5": "the gated delta rule",
    "qwen3.5-moe": "gated attention",
    "gemma4": "shared keys",
    "gemma4-moe": "heads of different sizes",
    "gpt-oss": "attention sinks",
    "granite": "a scaled residual",
    "ministral3": "queries that grow",
}
ON_TRITON = [variant for variant in VARIANTS if variant not in NOT_ON_TRITON]
needs_a_gpu = pytest.mark.skipif(not GPU, reason="torch finds no CUDA device")
needs_no_gpu = pytest.mark.skipif(GPU, reason="there is a CUDA device")


def config_of(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), print).config


@pytest.fixture(scope="module")
def device(tiny):
    with ringmill.LLM(tiny, logits_processors=plugins.ALL, **SMALL) as device:
        yield device


@pytest.mark.parametrize("name", MODELS)
def test_each_operation_equals_the_reference_on_ragged_steps_in_poisoned_memory(tmp_path, name):
    write_random_model(folder := tmp_path / name, MODELS[name], SPREAD)
    errors = operation_errors(folder, config_of(folder, **SMALL))
    assert errors.keys() >= {"embed", "norm", "rotate", "attend", "linear"}
    assert max(errors.values()) < 2e-5, errors


def test_a_kernel_that_leaves_its_output_unwritten_is_caught(tmp_path, monkeypatch):
    class Idle:
        """A kernel whose launches do nothing."""

        def __getitem__(self, grid):
            return lambda *args, **options: None

    write_random_model(folder := tmp_path / "gpt2", MODELS["gpt2"], SPREAD)
    monkeypatch.setattr(layers, "activate", Idle())
    assert operation_errors(folder, config_of(folder, **SMALL))["activated_linear"] == np.inf


@pytest.mark.parametrize(("variant", "missing"), NOT_ON_TRITON.items())
def test_a_family_that_needs_other_kernels_is_refused_by_name(checkpoint, variant, missing):
    with pytest.raises(StartupError, match=f"triton backend lacks .*{missing}.*--backend torch"):
        config_of(checkpoint(variant), **SMALL)


@pytest.mark.parametrize("variant", exhaustive_except(["llama", "gemma3", "qwen3-moe", "gpt2"], ON_TRITON))
def test_each_family_equals_transformers_past_its_window_warm_forked_and_preempted(checkpoint, variant):
    folder = checkpoint(variant)
    prompts = oracle.random_prompts([3, 39])
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=20)
    room = 45 * config_of(folder, **SMALL).kv_bytes_per_token
    cramped = {"max_model_len": 45, "block_size": 3, "kv_cache_memory_bytes": room}
    with open_rig(folder, **SMALL | cramped) as rig:
        cold = rig.generate(prompts, params)
        (warm,) = rig.generate(prompts[1:], replace(params, n=2, max_tokens=2))
        assert rig.totals["preemptions"] > 0
        assert warm.cached_tokens > 0
    for result in [*cold, warm]:
        oracle.assert_greedy(folder, result)


def test_sampling_on_the_device_equals_the_hosts(device, llm):
    found = generations.generate(device)
    expected = generations.generate(llm)
    differences = {name: generations.difference(found[name], expected[name]) for name in expected}
    assert max(differences.values()) < 1e-3, differences


def test_processors_choices_and_penalised_beams_on_the_device_equal_the_hosts(device, llm):
    params = SamplingParams(temperature=0, max_tokens=5, bad_words=["the wheel"], logprobs=1, ignore_eos=True)
    extra = [
        replace(params, extra_args={"script": [9, 8, 7]}),
        replace(params, structured_outputs={"choice": ["miller grinds", "the grain"]}),
        replace(params, n=2, use_beam_search=True, repetition_penalty=1.5),
    ]
    found = device.generate([[5, 6]] * 3, extra, progress=False)
    expected = llm.generate([[5, 6]] * 3, extra, progress=False)
    differences = [generations.difference(*pair) for pair in zip(found, expected, strict=True)]
    assert max(differences) < 1e-3, differences


def test_min_tokens_holds_back_every_stop_id_on_the_device(device):
    params = SamplingParams(temperature=0, min_tokens=3, logit_bias={EOS: 100, 9: 50}, stop_token_ids=[9])
    ids = device.generate([5, 6], params, progress=False)[0].outputs[0].token_ids.tolist()
    assert ids[3:] == [EOS]
    assert not {EOS, 9} & set(ids[:3])


def test_a_bad_word_is_banned_by_a_token_that_only_the_device_has(device, tokenizer):
    wheel, turns, grinds = (tokenizer.encode(word).ids[0] for word in (" wheel", " turns", " grinds"))
    bias = {wheel: 100, turns: 70, grinds: 40}
    params = SamplingParams(
        temperature=0, max_tokens=5, logit_bias=bias, bad_words=["wheel wheel", "turns wheel turns"]
    )
    (result,) = device.generate([5, 6], params, progress=False)
    assert result.outputs[0].token_ids.tolist() == [wheel, turns, wheel, grinds, wheel]


@pytest.mark.parametrize("structure", [{"choice": ["q", "x", "z"]}, {"regex": "[qxz]"}])
def test_allowed_ids_and_a_structure_both_hold(device, llm, tokenizer, structure):
    q, x, y = map(tokenizer.token_to_id, "qxy")
    params = SamplingParams(
        temperature=0,
        logit_bias={q: 50, y: 50},
        allowed_token_ids=[x, y, EOS],
        structured_outputs=structure,
    )
    for engine in (device, llm):
        assert engine.generate([5, 6], params, progress=False)[0].outputs[0].token_ids.tolist() == [x, EOS]


def test_a_server_gives_transformers_tokens_logprobs_and_beams_though_its_executor_dies(tiny):
    flags = [word for name, value in SMALL.items() for word in (f"--{name}", value)]
    (prompt,) = oracle.random_prompts([19])
    asked = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    with open_server(tiny, *flags) as server:
        assert server.figures()["backend"] == "triton"
        with ThreadPoolExecutor() as pool:  # A CUDA fault would end the executor in the same way.
            reply = pool.submit(server.complete, **asked, temperature=0, logprobs=0)
            wait_for(lambda: server.figures()["counters"]["tokens_generated"])
            os.kill(server.pids()["executor"], signal.SIGKILL)
            (greedy,) = reply.result()["choices"]
        beams = server.complete(**asked, n=3, use_beam_search=True)["choices"]
    assert greedy["token_ids"] == oracle.greedy(tiny, prompt, 5)
    expected = oracle.next_logprobs(tiny, prompt, greedy["token_ids"]).max(1)
    np.testing.assert_allclose(greedy["logprobs"]["token_logprobs"], expected, atol=1e-3)
    search = oracle.generate(
        tiny, prompt, max_new_tokens=5, num_beams=3, num_return_sequences=3, eos_token_id=None
    )
    assert [beam["token_ids"] for beam in beams] == search[:, len(prompt) :].tolist()


def test_a_padded_step_is_launched_before_the_last_is_read(tiny, monkeypatch):
    events = []
    prompts = oracle.random_prompts([2, 3, 4])
    # The bias makes one token repeat, and processed logprobs show whether its last time was counted.
    penalised = {"frequency_penalty": 1, "logit_bias": {7: 12}, "logprobs_mode": "processed_logprobs"}
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=2, **penalised)
    with open_rig(tiny, **SMALL) as rig:
        graphs = rig.executor.runner._decode_graphs
        wait = Transfers.wait
        for size, graph in graphs.items():
            graphs[size] = lambda size=size, graph=graph: (events.append(size), graph())
        monkeypatch.setattr(Transfers, "wait", lambda *args: events.append("wait") or wait(*args))
        results = rig.generate(prompts, params)
    # Three rows are padded to four, and the first such step goes up before the prefill has come down.
    assert 3 not in runner.BUCKETS
    assert events[0] == 4
    assert events.count(4) == 5
    with open_rig(tiny) as rig:
        assert max(map(generations.difference, results, rig.generate(prompts, params))) < 1e-3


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


@needs_no_gpu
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


@needs_a_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_check_passes_on_a_gpu(dtype):
    done = run_command("check", "--device", "cuda", "--dtype", dtype)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_a_gpu
def test_a_decode_step_never_synchronises(tiny):
    with open_rig(tiny, **SMALL) as rig:
        torch.cuda.set_sync_debug_mode("error")
        try:
            (result,) = rig.generate([[5, 6]], SamplingParams(temperature=0, ignore_eos=True, logprobs=20))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    oracle.assert_greedy(tiny, result)
