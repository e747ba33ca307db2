"""Quantized weights, adapters, pooling and windows on the triton backend, each against its own oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import trio
from gguf import GGMLQuantizationType as Type

from ringmill import RequestError, SamplingParams
from ringmill.actors.executor.backends.gpu.storage import DeviceStorage
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.parameters import Parameters
from ringmill.loading.inventory import Inventory
from ringmill.tools.check import generations
from support import oracle
from support.adapters import assert_each_equals_peft, logprob_error, merged, save_adapter, two_adapters
from support.checkpoints import EXPERTS, VARIANTS, save_checkpoint
from support.gguf_files import AS_LLAMA_CPP_ASSUMES, WIDE, mixed, write_gguf
from support.marks import exhaustive_except
from support.poolers import EMBEDDERS, QUERY, RERANKERS, TEXTS, their_embedder, their_reranker
from support.rig import open_rig
from support.triton_backend import SMALL, config_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

GREEDY = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=20)
QUANTIZED_SHAPES = {
    "llama": WIDE | {"num_hidden_layers": 1},
    "qwen3-moe": WIDE
    | EXPERTS
    | {"moe_intermediate_size": 256, "mlp_only_layers": [], "num_hidden_layers": 1},
    "gpt2": {"n_embd": 256, "n_head": 4},
}


@pytest.mark.parametrize("variant", exhaustive_except(["llama"], QUANTIZED_SHAPES))
def test_a_gguf_file_of_mixed_types_gives_what_transformers_does_with_its_weights(tmp_path, variant, caplog):
    folder = save_checkpoint(tmp_path, variant, **QUANTIZED_SHAPES[variant])
    path = write_gguf(folder, tmp_path / "model.gguf", mixed)
    with open_rig(path, **SMALL) as rig:
        (result,) = rig.generate(oracle.random_prompts([20]), GREEDY)
    oracle.assert_greedy(folder, result)
    assert "widens" not in caplog.text


def test_a_4_bit_file_stays_4_bit_and_takes_what_the_front_reckons(tmp_path):
    folder = save_checkpoint(tmp_path, "llama", **WIDE)
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: Type.Q4_K)
    config = config_of(path, **SMALL)
    storage = DeviceStorage(config)
    Parameters(config.model, Checkpoint.open(path), storage)
    taken = sum(tensor.nbytes for tensor in storage.tensors._parameters if tensor.ndim > 1)
    assert 8 * taken / config.model.parameters <= 5  # Rows this short lose 0.4 bits to their alignment.
    assert taken == pytest.approx(Inventory(config.model, Checkpoint.open(path)).size(config), rel=0.1)


@pytest.mark.parametrize("quantization", exhaustive_except(["int8"], ["int8", "int4"]))
def test_rounding_at_load_gives_the_weights_of_the_cpu_backend(tiny, quantization):
    params = replace(GREEDY, max_tokens=1, logprobs=-1)
    prompts = oracle.random_prompts([9])

    def logprobs(**options):
        with open_rig(tiny, max_logprobs=-1, **options) as rig:
            (output,) = rig.generate(prompts, params)[0].outputs
        return output.logprobs.top_logprobs[0, output.logprobs.top_ids[0].argsort()]

    on_the_host = logprobs(quantization=quantization)
    rounding = np.abs(on_the_host - logprobs()).max()
    assert np.abs(logprobs(quantization=quantization, **SMALL) - on_the_host).max() < 0.3 * rounding


@pytest.mark.parametrize("variant", exhaustive_except(["qwen3-moe"], VARIANTS))
def test_adapters_in_one_step_equal_pefts_merged_models(tmp_path, variant):
    layers = {"num_hidden_layers": 2, "mlp_only_layers": [1]} if variant == "qwen3-moe" else {}
    base = save_checkpoint(tmp_path / "base", variant, **AS_LLAMA_CPP_ASSUMES.get(variant, {}) | layers)
    adapters = two_adapters(base, variant, tmp_path)
    names = ["everywhere", None, "few"]
    with open_rig(base, lora_modules=adapters, **SMALL | {"max_model_len": 100}) as rig:
        requests = [
            rig.submit([prompt], replace(GREEDY, adapter=name, prompt_logprobs=0 if name == "few" else None))
            for prompt, name in zip(oracle.random_prompts([6, 2, 4]), names, strict=True)
        ]
        rig.run_dry()
        assert_each_equals_peft(base, adapters, names, [request.result(0) for request in requests])


def test_adapters_take_turns_in_one_place_and_one_too_large_for_it_is_refused(tiny, tmp_path):
    small = {"r": 2, "lora_alpha": 30, "target_modules": ["v_proj"]}
    adapters = {name: save_adapter(tiny, tmp_path / name, seed, **small) for seed, name in enumerate("ab")}
    large = save_adapter(tiny, tmp_path / "large", r=4, target_modules=["v_proj"])
    room = {"max_loras": 1, "adapter_memory_bytes": "2KiB"}
    with open_rig(tiny, lora_modules=adapters, **room, **SMALL) as rig:
        with pytest.raises(RequestError, match=r"on the GPU.*--adapter-memory-bytes 3072,"):
            trio.run(rig.engine.load_adapter, "large", large)
        for name in "ab":
            (result,) = rig.generate([[5, 6, 7]], replace(GREEDY, max_tokens=1, adapter=name))
            assert logprob_error(merged(tiny, adapters[name]), result) < 1e-3
            assert logprob_error(oracle.reference(tiny), result) > 1e-2


@pytest.mark.parametrize("variant", exhaustive_except(["qwen3"], EMBEDDERS))
def test_embeddings_equal_those_of_sentence_transformers(pooler, variant):
    with open_rig(pooler(variant), **SMALL | {"max_num_batched_tokens": 16, "max_model_len": None}) as rig:
        ours = rig.pool("embed", TEXTS[:3])
    np.testing.assert_allclose(ours, their_embedder(pooler(variant)).encode(TEXTS[:3]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", exhaustive_except(["xlm-roberta-reranker"], RERANKERS))
def test_scores_equal_those_of_a_cross_encoder(pooler, variant):
    pairs = [(QUERY, text) for text in (*TEXTS[:2], "the river turns, " * 60)]
    with open_rig(pooler(variant), **SMALL | {"max_model_len": None}) as rig:
        ours = rig.pool("rerank", pairs, truncate_prompt_tokens=-1)[:, 0]
    np.testing.assert_allclose(ours, their_reranker(pooler(variant)).predict(pairs), rtol=0, atol=1e-4)


def test_a_layer_with_a_window_gives_its_blocks_back_and_beams_copy_both_kinds(checkpoint):
    folder = checkpoint("gemma3")
    prompts = oracle.random_prompts([61])
    params = SamplingParams(n=2, use_beam_search=True, max_tokens=3, logprobs=2)
    with open_rig(folder, **SMALL | {"max_num_batched_tokens": 32}, block_size=4) as rig:
        request = rig.submit(prompts, params)
        held = []
        while not request.done:
            rig.step()
            held.append((int(rig.totals["window_blocks_used"]), int(rig.totals["blocks_used"])))
        assert any(0 < in_window < 0.6 * in_all for in_window, in_all in held)
        result = request.result(0)
    with open_rig(folder) as rig:
        assert generations.difference(result, rig.generate(prompts, params)[0]) < 1e-3


@pytest.mark.exhaustive
def test_new_weights_reach_graphs_that_had_a_layers_scale_as_a_number(checkpoint, tmp_path):
    folder = checkpoint("gemma4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.model.layers[0].layer_scalar *= 0.5
    model.save_pretrained(tmp_path)
    with open_rig(folder, **SMALL) as rig:
        rig.executor.runner.load(Checkpoint.open(tmp_path), lambda _: None)
        (result,) = rig.generate([[5, 6]], GREEDY)
    oracle.assert_greedy(tmp_path, result)
