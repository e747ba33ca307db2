"""The triton backend's results: on a GPU if there is one, and else in Triton's interpreter."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import ringmill
from ringmill import SamplingParams
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.model import BUCKETS
from ringmill.actors.executor.backends.gpu.operations import StepKind
from ringmill.tools.check import generations
from ringmill.tools.random_models import shape, write_random_model
from support import oracle, plugins
from support.checkpoints import EOS, VARIANTS
from support.live import figures, open_server, wait_for
from support.marks import exhaustive_except
from support.rig import open_rig
from support.triton_backend import GPU, SMALL, config_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture(scope="module")
def device(tiny):
    with ringmill.LLM(tiny, logits_processors=plugins.ALL, **SMALL) as device:
        yield device


@pytest.mark.parametrize("variant", exhaustive_except(["llama", "gpt-oss", "lfm2", "gpt2"], VARIANTS))
def test_each_family_equals_transformers_past_its_window_warm_forked_and_preempted(checkpoint, variant):
    folder = checkpoint(variant)
    # Mistral keeps only its window, so it takes more sequences and less memory to preempt one.
    lengths, tokens_of_memory = ([3, 3, 3, 3, 39], 21) if variant == "mistral" else ([3, 39], 45)
    prompts = oracle.random_prompts(lengths)
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=20)
    room = tokens_of_memory * config_of(folder, **SMALL).kv_bytes_per_token
    cramped = {"max_model_len": 45, "block_size": 3, "kv_cache_memory_bytes": room}
    with open_rig(folder, **SMALL | cramped) as rig:
        cold = rig.generate(prompts, params)
        (warm,) = rig.generate(prompts[-1:], replace(params, n=2, max_tokens=2))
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


def test_a_server_gives_transformers_tokens_logprobs_and_beams_though_its_executor_dies(tiny, tmp_path):
    flags = [word for name, value in SMALL.items() for word in (f"--{name}", value)]
    (prompt,) = oracle.random_prompts([19])
    asked = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    (gate := tmp_path / "gate").touch()  # It holds the reply, which a GPU would finish before the kill.
    held = {"vllm_xargs": {"gate": {"at": 3, "path": str(gate)}}}
    with open_server(tiny, *flags, "--logits-processors", "support.plugins:Gate") as server:
        assert server.figures()["backend"] == "triton"
        with ThreadPoolExecutor() as pool:  # A CUDA fault would end the executor in the same way.
            reply = pool.submit(server.complete, **asked, **held, temperature=0, logprobs=0)
            wait_for(lambda: server.figures()["counters"]["tokens_generated"])
            os.kill(server.pids()["executor"], signal.SIGKILL)
            assert not reply.done()
            gate.unlink()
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
    with open_rig(tiny, **SMALL, speculation="off") as rig:
        graphs = rig.executor.runner.model.graphs[StepKind(True, False, False)]
        wait = Transfers.wait
        for size, graph in graphs.items():
            graphs[size] = lambda size=size, graph=graph: (events.append(size), graph())
        monkeypatch.setattr(Transfers, "wait", lambda *args: events.append("wait") or wait(*args))
        results = rig.generate(prompts, params)
    # Three rows are padded to four, and the first such step goes up before the prefill has come down.
    assert 3 not in BUCKETS
    assert events[0] == 4
    assert events.count(4) == 5
    with open_rig(tiny) as rig:
        assert max(map(generations.difference, results, rig.generate(prompts, params))) < 1e-3


def test_prefills_and_a_full_batch_that_is_no_bucket_are_replayed_from_graphs(tiny):
    replayed = []
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=20)
    with open_rig(tiny, **SMALL | {"max_num_seqs": 5}, speculation="off") as rig:
        for graphs in rig.executor.runner.model.graphs.values():
            for size, graph in graphs.items():
                graphs[size] = lambda size=size, graph=graph: (replayed.append(size), graph())
        results = rig.generate(oracle.random_prompts([2, 2, 2, 3, 4]), params)
    assert 5 not in BUCKETS
    assert replayed == [16, 5]
    for result in results:
        oracle.assert_greedy(tiny, result)


def test_a_vocabulary_of_many_chunks_is_sampled_as_on_the_host(tmp_path):
    vocab_size = 151_936 if GPU else 9_001
    write_random_model(folder := tmp_path / "model", shape("llama", vocab_size, 16, 16, 1, 1, 1, 16))
    # Both are given the very same logits, since among so many tokens any rounding would change a rank.
    common = SamplingParams(
        max_tokens=40 if GPU else 2,
        ignore_eos=True,
        logprobs=20,
        logprobs_mode="processed_logprobs",
        extra_args={"noise": 6},
    )
    settings = [{"temperature": 0}, {}, {"top_k": 50, "top_p": 0.9}, {"min_p": 0.01, "temperature": 0.7}]

    def results(**options):
        with open_rig(folder, logits_processors=[plugins.Noise], **options) as rig:
            requests = [rig.submit([[5, 6]], replace(common, seed=1, **each)) for each in settings]
            rig.run_dry()
            return [request.result(0) for request in requests]

    assert max(map(generations.difference, results(**SMALL), results(max_model_len=300))) < 1e-3


@pytest.mark.exhaustive  # In the interpreter, test_training.py shows as much.
def test_new_weights_reach_the_graphs_from_the_device(checkpoint):
    folder = checkpoint("qwen3")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    with ringmill.LLM(folder, **SMALL) as llm:
        before = llm.generate([5, 6], params, progress=False)[0].outputs[0]
        for parameter in model.parameters():
            parameter.data *= 1.1
        llm.update_weights((name, each.to(SMALL["device"])) for name, each in model.named_parameters())
        after = llm.generate([5, 6], params, progress=False)[0].outputs[0]
    logprobs = model(torch.tensor([[5, 6, *after.token_ids.tolist()]])).logits[0, 1:-1].log_softmax(-1)
    np.testing.assert_allclose(after.logprobs.sampled, logprobs.amax(1).detach(), atol=1e-3)
    assert not np.allclose(after.logprobs.sampled, before.logprobs.sampled, atol=1e-3)


def test_a_processor_given_an_id_outside_the_vocabulary_fails_only_its_request(device):
    params = SamplingParams(max_tokens=1, ignore_eos=True)
    pid = figures(device)["actors"]["executor"]["pid"]
    with pytest.raises(ringmill.RingmillError, match="IndexError"):
        device.generate([5, 6], replace(params, extra_args={"ban": [10**6]}), progress=False)
    assert len(device.generate([5, 6], params, progress=False)[0].outputs[0].token_ids) == 1
    assert figures(device)["actors"]["executor"]["pid"] == pid


@pytest.mark.parametrize("variant", ["qwen3", "gpt-oss"])
def test_the_torch_fallback_stays_on_the_attention_kernels_that_keep_no_logits(checkpoint, variant):
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=20)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with open_rig(checkpoint(variant), **SMALL | {"backend": "torch"}) as rig, sdpa_kernel(fused):
        # Those kernels take 32 or 64 queries at once, and treat one that is left over in a way of its own.
        results = [rig.generate([prompt], params)[0] for prompt in oracle.random_prompts([33, 39])]
    for result in results:
        oracle.assert_greedy(checkpoint(variant), result)


def test_the_torch_fallback_never_makes_a_mask_for_all_of_a_long_chunk_with_sinks(checkpoint):
    params = SamplingParams(max_tokens=1, temperature=0, ignore_eos=True, logprobs=20)
    with (
        open_rig(checkpoint("gpt-oss"), backend="torch") as rig,
        mock.patch.object(
            functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
        ) as attend,
    ):
        (result,) = rig.generate(oracle.random_prompts([300]), params)
    assert max(call.kwargs["attn_mask"].shape[-2] for call in attend.call_args_list) == 128
    oracle.assert_greedy(checkpoint("gpt-oss"), result)
