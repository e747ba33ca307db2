"""Loading, replacing and refusing LoRA adapters."""

import os
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import trio

import ringmill
from ringmill import RequestError, SamplingParams, StartupError
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support import oracle
from support.adapters import logprob_error, merged, peft_model, save_adapter
from support.checkpoints import edit_json, save_checkpoint
from support.hub import open_hub
from support.live import fingerprint, until
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([40])
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=5, adapter="tuned")
CONFIG = {"r": 4, "lora_alpha": 10, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}
WEIGHTS = "adapter_model.safetensors"
FIRST = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    return [save_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed, **CONFIG) for seed in (1, 2)]


@pytest.fixture(scope="module")
def rig(tiny, versions):
    with open_rig(tiny, lora_modules={"tuned": versions[0]}, max_lora_rank=8, speculation="off") as rig:
        yield rig


def adapter_files():
    """How many this process has open."""
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names.append(os.readlink(link))
    return sum("ringmill-adapter" in name for name in names)


def test_a_replaced_adapter_finishes_its_requests_and_shares_no_cache_with_the_new_one(tiny, versions):
    with open_rig(tiny, lora_modules={"tuned": versions[0]}, max_loras=1, speculation="off") as rig:
        running = rig.submit([PROMPT], replace(PARAMS, max_tokens=30))
        rig.step(5)
        trio.run(rig.engine.load_adapter, "tuned", versions[1])
        (new,) = rig.generate([PROMPT], PARAMS)
        assert logprob_error(merged(tiny, versions[0]), running.result(0)) < 1e-3
        assert logprob_error(merged(tiny, versions[1]), new) < 1e-3
        assert (
            new.cached_tokens == rig.generate([PROMPT], replace(PARAMS, adapter=None))[0].cached_tokens == 0
        )

        trio.run(rig.engine.load_adapter, "copy", versions[1])
        (again,) = rig.generate([PROMPT], replace(PARAMS, adapter="copy"))
        assert (again.cached_tokens, fingerprint(again)) == (32, fingerprint(new))

        files = adapter_files()
        for version in versions * 3:
            trio.run(rig.engine.load_adapter, "tuned", version)
            rig.generate([PROMPT], PARAMS)
        assert adapter_files() == files
        trio.run(rig.engine.unload_adapter, "tuned")
        assert list(rig.engine.adapters) == ["copy"]
        with pytest.raises(RequestError, match="No adapter is loaded under the name tuned"):
            rig.generate([PROMPT], PARAMS)


def test_tensors_and_live_models_load_as_their_folder_does(rig, tiny, versions, caplog):
    def outcome(*arguments):
        trio.run(rig.engine.load_adapter, "live", *arguments)
        return fingerprint(rig.generate([PROMPT], replace(PARAMS, adapter="live"))[0])

    expected = fingerprint(rig.generate([PROMPT], PARAMS)[0])
    model = peft_model(tiny, 1, **CONFIG)
    config = model.peft_config["default"]
    saved = peft.get_peft_model_state_dict(model)
    assert outcome(saved) != expected
    assert "came with no config" in caplog.text
    assert outcome(saved, config) == expected
    assert (
        outcome({name: tensor.numpy() for name, tensor in saved.items()}) == expected
    )  # It keeps the config.
    wrapped = ((f"module._orig_mod.{name}", tensor) for name, tensor in model.named_parameters())
    assert outcome(wrapped, config.to_dict()) == expected
    model.add_adapter("reference", peft.LoraConfig(use_dora=True))
    assert outcome(model) == outcome(torch.nn.DataParallel(model)) == expected
    with pytest.raises(RequestError, match="2 adapters"):
        outcome(model.state_dict(), config)


def without(suffix):
    return lambda tensors: {name: each for name, each in tensors.items() if suffix not in name}


def beside(name, *shape):
    return lambda tensors: tensors | {name: torch.zeros(shape)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed base"),
        ({"use_some_later_variant": True}, "use_some_later_variant"),
        ({"r": 9}, "is 9; the limit is 8"),
        ({"r": 2}, "another rank"),
        ({"r": "many"}, "makes no sense"),
        ({"rank_pattern": {"(": 4}}, "makes no sense"),
        ({"lora_alpha": 1e300}, "NaN or infinity"),
        (without("layers.1."), "lacks model.layers.1.* another base"),
        (without("q_proj.lora_B"), "but not .*q_proj.lora_B"),
        (without("lora"), "no lora_A"),
        (beside(f"{FIRST}.lora_A.weight", 4, 64), r"shape \[4, 64\].*another base"),
        (beside(f"{FIRST}.lora_magnitude_vector", 72), "lora_magnitude_vector"),
        (beside("base_model.model.model.embed_tokens.lora_embedding_A", 4, 403), "not embeddings"),
        (beside("base_model.model.lm_head.base_layer.weight", 500, 72), "another base"),
        (
            lambda tensors: {name.replace(".1.", ".2."): each for name, each in tensors.items()},
            "no such linear",
        ),
        (lambda tensors: {name: each / 0 for name, each in tensors.items()}, "NaN or infinity"),
        (lambda tensors: {name: each.int() for name, each in tensors.items()}, "is I32"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name_and_the_old_version_serves_on(
    rig, versions, tmp_path, change, message
):
    folder = shutil.copytree(versions[1], tmp_path / "bad")
    if isinstance(change, dict):
        edit_json(folder / "adapter_config.json", **change)
    else:
        safetensors.torch.save_file(
            change(safetensors.torch.load_file(versions[1] / WEIGHTS)), folder / WEIGHTS
        )
    before = fingerprint(rig.generate([PROMPT], PARAMS)[0])
    with pytest.raises(RequestError, match=f"tuned was not loaded.*{message}"):
        trio.run(rig.engine.load_adapter, "tuned", folder)
    assert fingerprint(rig.generate([PROMPT], PARAMS)[0]) == before


def test_missing_and_damaged_files_and_bad_options_are_refused_at_the_start(tiny, versions, tmp_path):
    truncated, pickled = (shutil.copytree(versions[0], tmp_path / name) for name in ("truncated", "pickled"))
    (truncated / WEIGHTS).write_bytes((truncated / WEIGHTS).read_bytes()[:-9])
    (pickled / WEIGHTS).rename(pickled / "adapter_model.bin")
    other = save_adapter(save_checkpoint(tmp_path / "gpt2", "gpt2"), tmp_path / "other")
    for options, message in [
        ({"lora_modules": [f"a={truncated}"]}, "truncated or damaged"),
        ({"lora_modules": [f"a={pickled}"]}, "never pickles"),
        ({"lora_modules": [f"a={tiny}"]}, "no adapter_config.json"),
        ({"lora_modules": [f"a={other}"]}, "another base"),
        ({"lora_modules": ["a=./nowhere"]}, "no folder"),
        ({"lora_modules": [str(other)]}, "NAME=PATH"),
        ({"lora_modules": ["a=b", '{"name": "a", "path": "c"}']}, "twice"),
        ({"lora_modules": {"a\n": other}}, "printable"),
    ]:
        with pytest.raises(StartupError, match=message):
            Model.load(str(tiny), EngineOptions.checked(options), print)


def test_an_engine_without_enable_lora_says_so(llm, versions):
    for call in (lambda: llm.load_adapter("tuned", versions[0]), lambda: llm.generate(PROMPT, PARAMS)):
        with pytest.raises(RequestError, match="--enable-lora"):
            call()


@pytest.mark.slow
async def test_adapters_outlive_a_crash_a_sleep_an_update_and_their_folder(tiny, versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "adapter")
    long = replace(PARAMS, max_tokens=300)
    async with ringmill.open_engine(tiny, enable_lora=True, speculation="off") as engine:
        pids = engine.front.ports.counters.actors["pid"]
        first_pids = pids.tolist()
        await engine.load_adapter("tuned", folder)
        shutil.rmtree(folder)
        expected = await engine.generate(PROMPT, long)
        async with engine.stream(PROMPT, long) as stream:
            await anext(stream)
            await engine.pause("keep")
            await engine.load_adapter("tuned", versions[1])
            assert pids.tolist() == first_pids
            os.kill(first_pids[2], signal.SIGKILL)
            await until(lambda: engine.statistics().counters["restarts"])
            await engine.resume()
            async for _ in stream:
                pass
        assert fingerprint(stream.result()) == fingerprint(expected)

        await engine.sleep()
        async with engine.stream(PROMPT, PARAMS) as stream:  # It is held, and so gets the version of later.
            await engine.load_adapter("tuned", versions[0])
            await engine.wake_up()
            async for _ in stream:
                pass
        assert logprob_error(merged(tiny, versions[0]), stream.result()) < 1e-3

        other = save_checkpoint(tmp_path / "other", seed=5)
        await engine.update_weights(other)
        assert logprob_error(merged(other, versions[0]), await engine.generate(PROMPT, PARAMS)) < 1e-3
        (scores,) = await engine.score(PROMPT, [[7]], adapter="tuned")
        logits = merged(other, versions[0])(torch.tensor([PROMPT])).logits[0, -1]
        assert scores[0] == pytest.approx(logits.log_softmax(-1)[7].item(), abs=1e-3)


@pytest.mark.slow
def test_a_model_and_an_adapter_are_downloaded_to_the_folder_that_is_asked_for(tiny, versions, tmp_path):
    folders = {"owner/base": tiny, "owner/adapter": versions[0]}
    repositories = {
        name: {path.name: path.read_bytes() for path in folder.iterdir()} for name, folder in folders.items()
    }
    script = f"""
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
options = EngineOptions.checked(dict(lora_modules=["tuned=owner/adapter"], download_dir="{tmp_path}/own"))
print(Model.load("owner/base", options, lambda _: None).adapters["tuned"].place)
"""
    with open_hub(repositories, tmp_path / "usual") as hub:
        assert hub.run(script) == ["owner/adapter"]
    assert {path.name for path in tmp_path.glob("own/models*")} == {
        "models--owner--base",
        "models--owner--adapter",
    }
    assert not list(tmp_path.glob("usual/models*"))
