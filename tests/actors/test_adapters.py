"""LoRA adapters in a step: against PEFT's merged models, and against themselves alone."""

from dataclasses import replace

import pytest
import trio
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import SamplingParams
from support import oracle
from support.adapters import assert_each_equals_peft, logprob_error, merged, save_adapter, two_adapters
from support.checkpoints import VARIANTS, save_checkpoint
from support.drafters import free_drafts
from support.gguf_files import AS_LLAMA_CPP_ASSUMES, WIDE, write_gguf
from support.live import fingerprint
from support.marks import exhaustive_except
from support.rig import open_rig

PARAMS = SamplingParams(max_tokens=5, seed=0, ignore_eos=True, logprobs=10, prompt_logprobs=1)
PROMPTS = oracle.random_prompts([23, 2, 40, 9, 17, 1])
SMALL = {"max_model_len": 100, "max_num_seqs": 12}


def run_together(rig, names, params=PARAMS):
    requests = [
        rig.submit([prompt], replace(params, adapter=name))
        for prompt, name in zip(PROMPTS, names, strict=False)
    ]
    rig.run_dry()
    assert all(request.done and not request.error for request in requests)
    return [request.result(0) for request in requests]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", exhaustive_except(["phi3", "gpt2", "qwen3.5-moe", "gemma4", "gpt-oss"], VARIANTS)
)
def test_each_family_equals_pefts_merged_model_from_a_folder_from_gguf_and_in_torch(tmp_path, variant):
    base = save_checkpoint(tmp_path / "base", variant, **AS_LLAMA_CPP_ASSUMES.get(variant, {}))
    gguf = write_gguf(base, tmp_path / "model.gguf", lambda name: Type.F32)
    adapters = two_adapters(base, variant, tmp_path)
    names = ["everywhere", "few", None, "few", "everywhere", "everywhere"]
    results = []
    for path, backend in ((base, "cpu"), (gguf, "cpu"), (base, "torch")):
        with open_rig(path, backend=backend, lora_modules=adapters, **SMALL) as rig:
            results += run_together(rig, names)
    assert_each_equals_peft(base, adapters, 3 * names, results)


def test_the_head_the_router_and_experts_that_are_modules_of_their_own_can_be_adapted(tmp_path):
    base = save_checkpoint(tmp_path / "base", "qwen3-moe")
    # PEFT turns these names into the fused parameters that transformers has now.
    targets = ["lm_head", "gate", "gate_proj", "up_proj", "down_proj"]
    adapters = {
        "fused": save_adapter(
            base, tmp_path / "fused", target_modules=targets, r=2, alpha_pattern={"gate.weight": 20}
        )
    }
    with open_rig(base, lora_modules=adapters, **SMALL) as rig:
        assert_each_equals_peft(base, adapters, ["fused", None], run_together(rig, ["fused", None]))

        # This is how an adapter of one expert was saved before that.
        model = oracle.reference.__wrapped__(base)
        experts = model.model.layers[2].mlp.experts
        a, b = experts.gate_up_proj.data[0, :3].clone(), experts.gate_up_proj.data[1, :40, :3].clone()
        tensors = {}
        for expert in (1, 3, 4):
            module = f"base_model.model.model.layers.2.mlp.experts.{expert}.up_proj"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            experts.gate_up_proj.data[expert, 40:] += 2 * b @ a
        trio.run(rig.engine.load_adapter, "apart", tensors, {"r": 3, "lora_alpha": 6})
        (result,) = run_together(rig, ["apart"])
    assert logprob_error(model, result) < 1e-3 < logprob_error(oracle.reference(base), result)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "int8"])
def test_a_quantized_base_takes_adapters_and_is_as_close_to_peft_as_without(tmp_path, kind):
    base = save_checkpoint(tmp_path / "base", "llama", **WIDE)
    path = write_gguf(base, tmp_path / "model.gguf", lambda name: Type.Q4_K) if kind == "gguf" else base
    adapters = two_adapters(base, "llama", tmp_path)
    names = ["everywhere", "few", None]
    with open_rig(path, lora_modules=adapters, quantization=None if kind == "gguf" else kind, **SMALL) as rig:
        together = run_together(rig, names)
        rig.engine.front.ports.control.cache_resets += 1
        alone = [
            rig.generate([prompt], replace(PARAMS, adapter=name))[0]
            for prompt, name in zip(PROMPTS, names, strict=False)
        ]
    assert list(map(fingerprint, together)) == list(map(fingerprint, alone))
    rounding = logprob_error(oracle.reference(base), together[-1])
    for name, result in zip(adapters, together, strict=False):
        error = logprob_error(merged(base, adapters[name]), result)
        assert error < 3 * rounding < logprob_error(oracle.reference(base), result)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3-moe", "lfm2"])
def test_a_result_has_the_same_bits_whatever_other_adapters_run(checkpoint, tmp_path, variant):
    base = checkpoint(variant)
    adapters = two_adapters(base, variant, tmp_path) | {
        "third": save_adapter(base, tmp_path / "third", 3, r=1)
    }
    names = [None, *adapters]
    kinds = [
        replace(PARAMS, n=2),
        replace(PARAMS, n=2, use_beam_search=True),
        replace(PARAMS, max_tokens=20, temperature=0),
    ]
    with open_rig(
        base, lora_modules=adapters, enable_prefix_caching=False, speculation="off", **SMALL
    ) as rig:
        alone = {
            (number, name, kind): fingerprint(
                rig.generate([PROMPTS[number]], replace(params, adapter=name))[0]
            )
            for number in range(3)
            for name in names
            for kind, params in enumerate(kinds)
        }
        kv_bytes = 130 * rig.engine.model.config.kv_bytes_per_token
    with open_rig(base, **SMALL) as rig:
        assert fingerprint(rig.generate(PROMPTS[:1], kinds[0])[0]) == alone[0, None, 0]

    scarce = {"max_num_batched_tokens": 23, "block_size": 5, "kv_cache_memory_bytes": kv_bytes, "threads": 2}
    with open_rig(base, lora_modules=adapters, max_loras=2, **SMALL | scarce) as rig, free_drafts(rig):

        @settings(max_examples=15)
        @given(st.lists(st.tuples(st.sampled_from(list(alone)), st.integers(1, 3)), min_size=4, max_size=12))
        def check(arrivals):
            requests = []
            for (number, name, kind), steps in arrivals:
                requests.append(rig.submit([PROMPTS[number]], replace(kinds[kind], adapter=name)))
                rig.step(steps)
            rig.run_dry()
            assert [fingerprint(each.result(0)) for each in requests] == [alone[key] for key, _ in arrivals]

        check()
        assert min(rig.totals[name] for name in ("preemptions", "prefix_cache_hits", "tokens_drafted")) > 0


def test_adapters_take_turns_for_places_and_hold_up_no_other_request(tiny, tmp_path):
    adapters = {name: save_adapter(tiny, tmp_path / name, seed) for seed, name in enumerate("abc")}
    long = replace(PARAMS, max_tokens=40, prompt_logprobs=None)
    with open_rig(tiny, lora_modules=adapters, max_loras=2, speculation="off", **SMALL) as rig:

        def submit(name, params):
            return rig.submit(PROMPTS[:1], replace(params, adapter=name))

        first_a, first_b = submit("a", long), submit("b", replace(long, max_tokens=70))
        waiting_c, base, second_b, second_a = (submit(name, PARAMS) for name in ("c", None, "b", "a"))
        rig.step(20)
        # `a` was asked for least recently, so it takes no more requests until `c` has had its place.
        assert (base.done, second_b.done, waiting_c.started, second_a.started) == (True, True, False, False)
        rig.step(35)
        assert (first_a.done, waiting_c.done, first_b.done) == (True, True, False)
        rig.run_dry()
        assert second_a.done

        # Places go by priority too.
        rig.submit(PROMPTS[:1], replace(long, adapter="a"))
        holding = submit("b", replace(long, max_tokens=10))
        trio.run(rig.engine.load_adapter, "d", adapters["a"])
        late, urgent = submit("c", replace(PARAMS, priority=1)), submit("d", replace(PARAMS, priority=-1))
        while not holding.done:
            rig.step()
        rig.step(3)
        assert (urgent.started, late.started) == (True, False)
    assert logprob_error(merged(tiny, adapters["c"]), waiting_c.result(0)) < 1e-3
    assert logprob_error(merged(tiny, adapters["a"]), second_a.result(0)) < 1e-3
