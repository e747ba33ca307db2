"""What a trainer does between rollouts."""

import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
import trio

import ringmill
from ringmill import RequestError, SamplingParams
from ringmill.shm.cache import cache_root
from support import oracle
from support.checkpoints import edit_json, save_checkpoint
from support.live import figures, fingerprint, is_gone, open_server, until, wait_for
from support.rig import open_rig

pytestmark = pytest.mark.slow

(PROMPT,) = oracle.random_prompts([40])
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=5)
LONG = replace(GREEDY, max_tokens=400)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


def actor_pids(engine):
    return engine.front.ports.counters.actors["pid"][1:].tolist()


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {}),
        ("qwen3-moe", {}),
        ("gpt2", {"backend": "torch"}),
        ("qwen3", {"backend": "triton", "device": "cpu", "max_num_seqs": 4}),
    ],
)
def test_logprobs_equal_the_trainers_before_and_after_an_update(checkpoint, variant, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(variant), dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    prompt = PROMPT[:18]
    params = SamplingParams(n=2, max_tokens=4, seed=0, ignore_eos=True, logprobs=0)
    with ringmill.LLM(checkpoint(variant), generation_config="vllm", **options) as llm:
        sums = []
        for version in range(2):
            (result,) = llm.generate(prompt, params)
            ids = torch.tensor([[*prompt, *output.token_ids.tolist()] for output in result.outputs])
            logprobs = model(ids).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
            taken = logprobs.gather(2, ids[:, len(prompt) :, None])[..., 0]
            found = [output.logprobs.sampled for output in result.outputs]
            np.testing.assert_allclose(found, taken.detach(), atol=1e-3, rtol=0)
            assert (result.cached_tokens, result.outputs[0].weight_version) == (0, version)
            sums.append(taken.sum().item())
            (-taken.sum()).backward()
            optimizer.step()
            assert (
                llm.update_weights(model.state_dict() if version else model.named_parameters()) == version + 1
            )
    assert abs(sums[1] - sums[0]) > 0.1


def test_a_bad_update_changes_nothing_and_a_partial_one_keeps_the_rest(tiny, other, tmp_path):
    damaged, unlike = (shutil.copytree(other, tmp_path / name) for name in ("damaged", "unlike"))
    last = max(damaged.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-9])
    edit_json(unlike / "config.json", rms_norm_eps=0.5)
    good = {"model.norm.weight": torch.zeros(72)}
    with ringmill.LLM(tiny) as llm:
        expected = fingerprint(llm.generate(PROMPT, GREEDY)[0])
        for source, message in [
            (good | {"model.norms.weight": torch.zeros(72)}, "Did you mean model.norm.weight"),
            (good | {"model.embed_tokens.weight": np.zeros((3, 72), np.float32)}, r"shape \[3, 72\]"),
            ({"model.norm.weight": torch.zeros(72, dtype=torch.int32)}, "is int32"),
            ({"model.norm.weight": [0.0] * 72}, "not a tensor"),
            ({}, "No tensor"),
            (damaged, last.name),
            (unlike, "norm_epsilon"),
            (tmp_path / "nowhere", "no folder"),
        ]:
            with pytest.raises(RequestError, match=f"(?s)unchanged.*{message}"):
                llm.update_weights(source)
        assert (llm.weight_version, fingerprint(llm.generate(PROMPT, GREEDY)[0])) == (0, expected)

        llm.update_weights(other)
        llm.update_weights(good)
        np.testing.assert_allclose(
            llm.generate(PROMPT, GREEDY)[0].outputs[0].logprobs.sampled, -np.log(403), 1e-5
        )
        llm.update_weights({"model.norm.weight": oracle.reference(other).model.norm.weight})
        oracle.assert_greedy(other, llm.generate(PROMPT, GREEDY)[0])


@pytest.mark.parametrize("mode", ["wait", "abort"])
async def test_no_reply_mixes_versions(tiny, other, mode):
    results = {}
    async with ringmill.open_engine(tiny) as engine:

        async def generate(name, params):
            results[name] = await engine.generate(PROMPT, params)

        async with engine.stream(PROMPT, LONG) as chunks, trio.open_nursery() as nursery:
            await anext(chunks)
            await engine.pause("keep")
            nursery.start_soon(generate, "held", GREEDY)
            assert await engine.update_weights(other, mode) == 1
            assert "held" not in results
            await engine.resume()
            async for _ in chunks:
                pass
    (old,) = chunks.result().outputs
    (new,) = results["held"].outputs
    assert (old.weight_version, new.weight_version, results["held"].cached_tokens) == (0, 1, 0)
    assert old.finish_reason == {"wait": "length", "abort": "abort"}[mode]
    oracle.assert_greedy(tiny, chunks.result())
    oracle.assert_greedy(other, results["held"])


async def test_an_update_outlives_its_source_a_death_and_sleep_and_is_never_cached(tiny, other, tmp_path):
    async with ringmill.open_engine(tiny) as engine:
        executor = psutil.Process(actor_pids(engine)[1])
        await engine.update_weights(folder := shutil.copytree(other, tmp_path / "model"))
        shutil.rmtree(folder)
        assert not [area for area in executor.memory_maps() if str(cache_root() / "weights") in area.path]
        os.kill(executor.pid, signal.SIGKILL)
        oracle.assert_greedy(other, await engine.generate(PROMPT, GREEDY))

        pids = actor_pids(engine)
        await engine.sleep()
        assert engine.is_sleeping
        assert all(map(is_gone, pids))
        async with engine.stream(PROMPT, GREEDY) as chunks:
            await engine.wake_up()
            async for _ in chunks:
                pass
        oracle.assert_greedy(other, chunks.result())
        assert chunks.result().outputs[0].weight_version == 1

        await engine.sleep()
        await engine.update_weights(tiny)
        await engine.wake_up()
        oracle.assert_greedy(tiny, await engine.generate(PROMPT, GREEDY))
        assert engine.front.ports.counters.totals["restarts"] == 1


async def test_pause_holds_and_abort_all_returns_what_there_is(tiny):
    results = []
    async with ringmill.open_engine(tiny, max_num_seqs=2) as engine, trio.open_nursery() as nursery:
        totals = engine.front.ports.counters.totals[0]

        async def generate(params):
            results.append(await engine.generate(PROMPT, params))

        nursery.start_soon(generate, replace(LONG, n=50))
        await until(lambda: totals["tokens_generated"] > 10)
        await engine.pause("keep")
        await trio.sleep(0.2)  # for the steps in flight
        steps = totals["steps"].item()
        nursery.start_soon(generate, GREEDY)
        await trio.sleep(0.2)
        assert (engine.is_paused, totals["steps"]) == (True, steps)
        assert await engine.abort_all() == 2
        await until(lambda: len(results) == 2)
        await engine.resume()
        await generate(GREEDY)
    cut, held = sorted(results[:2], key=lambda result: -len(result.outputs))
    assert (cut.outputs[-1].finish_reason, held.outputs[0].finish_reason) == ("abort", "abort")
    assert len(held.outputs[0].token_ids) == 0
    oracle.assert_greedy(tiny, replace(cut, outputs=cut.outputs[:1]))
    assert len(cut.outputs[0].token_ids) > 0
    oracle.assert_greedy(tiny, results[2])


def test_resetting_the_prefix_cache_empties_it(llm):
    assert [llm.generate(PROMPT, GREEDY)[0].cached_tokens for _ in range(2)][1] == 32
    llm.reset_prefix_cache()
    wait_for(lambda: figures(llm)["kv"]["blocks_cached"] == 0)
    assert llm.generate(PROMPT, GREEDY)[0].cached_tokens == 0


def test_the_admin_routes_exist_only_when_asked_for(tiny, other, server):
    assert server.http.post("/pause").status_code == 404
    with open_server(tiny, "--enable-admin-api") as admin:
        post = admin.http.post
        asked = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}
        assert post("/pause", params={"mode": "wait"}).status_code == 200
        assert admin.http.get("/is_paused").json() == {"is_paused": True}
        with admin.http.stream("POST", "/v1/completions", json=asked | {"stream": True}) as held:
            assert post("/abort_requests").json()["aborted"] == 1
            assert '"finish_reason":"abort"' in held.read().decode()
        for path, body in [
            ("/pause", {"mode": "later"}),
            ("/update_weights_from_disk", {}),
            ("/update_weights_from_disk", {"model_path": "nowhere"}),
        ]:
            assert post(path, json=body).status_code == 400
        assert (
            post("/update_weights_from_disk", json={"model_path": str(other)}).json()["weight_version"] == 1
        )
        for path in ("/resume", "/reset_prefix_cache", "/sleep?level=1"):
            assert post(path).status_code == 200
        assert admin.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert post("/wake_up").status_code == 200
        (choice,) = admin.complete(**asked, ignore_eos=True)["choices"]
    assert (choice["token_ids"], choice["weight_version"]) == (oracle.greedy(other, PROMPT, 16), 1)


def test_the_example_runs_with_the_engine_and_the_trainer_in_step(tiny):
    example = Path(__file__).parents[2] / "examples" / "policy_gradient.py"
    said = subprocess.run([sys.executable, example, tiny, "2"], capture_output=True, check=True).stdout
    rounds = re.findall(rb"version (\d): reward \S+, logprob gap (\S+)", said)
    assert [(int(version), float(gap) < 1e-3) for version, gap in rounds] == [(0, True), (1, True)]


@pytest.mark.parametrize("variant", ["lfm2-moe", "qwen3.5-moe", "gemma4-moe", "gpt-oss"])
def test_a_live_models_tensors_give_the_bits_of_a_cold_start(checkpoint, tmp_path, variant):
    """The buffers, such as `expert_bias`, are not among the parameters, and so keep their last values."""
    trained = save_checkpoint(tmp_path, variant, seed=1)
    live = transformers.AutoModelForCausalLM.from_pretrained(trained)
    with open_rig(trained) as rig:
        expected = fingerprint(rig.generate([PROMPT], GREEDY)[0])
    with ringmill.LLM(checkpoint(variant), threads=1) as llm:
        llm.generate(PROMPT, GREEDY)
        llm.update_weights(live.state_dict())
        assert fingerprint(llm.generate(PROMPT, GREEDY)[0]) == expected
        llm.update_weights(oracle.reference(checkpoint(variant)).named_parameters())
        assert fingerprint(llm.generate(PROMPT, GREEDY)[0]) != expected
        llm.update_weights(live.named_parameters())
        assert fingerprint(llm.generate(PROMPT, GREEDY)[0]) == expected
        name, fused = next(pair for pair in live.named_parameters() if pair[0].endswith("experts.down_proj"))
        for misshapen in (fused.flatten(0, 1), fused[None], fused[:3]):
            with pytest.raises(RequestError, match=f"{name} has the shape"):
                llm.update_weights(live.state_dict() | {name: misshapen})
