"""The engine on GGUF files, against transformers on the same weights."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ringmill
from ringmill import RequestError, SamplingParams, StartupError
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support import oracle
from support.checkpoints import EXPERTS, VARIANTS, save_checkpoint
from support.gguf_files import AS_LLAMA_CPP_ASSUMES, WIDE, mixed, write_gguf
from support.live import fingerprint, open_server
from support.rig import open_rig

PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=-1)


def load(path, **options):
    return Model.load(str(path), EngineOptions.checked(options), lambda _: None)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A Llama's folder, which also holds the same weights as model.gguf."""
    folder = save_checkpoint(tmp_path_factory.mktemp("quantized"), "llama", **WIDE)
    write_gguf(folder, folder / "model.gguf", mixed)
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_every_family_loads_from_gguf_and_matches_transformers(tmp_path, variant):
    folder = save_checkpoint(tmp_path, variant, **AS_LLAMA_CPP_ASSUMES.get(variant, {}))
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: Type.BF16)
    with open_rig(path, max_logprobs=-1, max_model_len=200, max_num_seqs=4) as rig:
        (result,) = rig.generate(oracle.random_prompts([70]), PARAMS)
    oracle.assert_greedy(folder, result)


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("llama", WIDE),
        ("qwen3-moe", WIDE | EXPERTS | {"moe_intermediate_size": 256, "mlp_only_layers": []}),
        ("gpt2", {"n_embd": 256, "n_head": 4}),
    ],
    ids=["llama", "qwen3-moe", "gpt2"],
)
@pytest.mark.slow
def test_a_mixture_of_types_stays_close_and_depends_on_the_request_alone(tmp_path, variant, shape):
    folder = save_checkpoint(tmp_path, variant, **shape)
    path = write_gguf(folder, tmp_path / "model.gguf", mixed)
    prompts = oracle.random_prompts([1, 2, 17, 70, 130])
    options = {"max_logprobs": -1, "max_model_len": 150, "max_num_seqs": 8}
    with open_rig(path, enable_prefix_caching=False, threads=2, **options) as rig:
        together = rig.generate(prompts, PARAMS)
        alone = [rig.generate([prompt], PARAMS)[0] for prompt in prompts]
        kv_bytes = 150 * rig.engine.model.config.kv_bytes_per_token
    scarce = {"max_num_batched_tokens": 11, "block_size": 5, "kv_cache_memory_bytes": kv_bytes, "threads": 3}
    with open_rig(path, **options, **scarce) as rig:
        chunked = rig.generate(prompts, PARAMS)
        (forked,) = rig.generate(prompts[-1:], replace(PARAMS, n=3))
        assert forked.cached_tokens > 0
    for results in (together, chunked, [*alone[:-1], replace(forked, outputs=forked.outputs[-1:])]):
        assert list(map(fingerprint, results)) == list(map(fingerprint, alone))
    assert 1e-7 < oracle.mean_divergence(folder, together) < 2e-3


@pytest.mark.slow
def test_the_torch_backend_runs_the_files_own_weights(quantized, caplog):
    with open_rig(quantized / "model.gguf", backend="torch", max_logprobs=-1) as rig:
        (result,) = rig.generate(oracle.random_prompts([20]), PARAMS)
    oracle.assert_greedy(quantized, result)
    assert "widens every quantized matrix to float32" in caplog.text


@pytest.mark.slow
def test_what_is_widened_is_logged_and_still_right(tmp_path, caplog):
    folder = save_checkpoint(tmp_path, "llama", **WIDE)
    types = {"blk.0.attn_v.weight": Type.F16, "blk.1.ffn_down.weight": Type.IQ2_XXS}
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: types.get(name, Type.Q4_K))
    with caplog.at_level(logging.INFO, "ringmill"), open_rig(path, max_logprobs=-1) as rig:
        results = rig.generate(oracle.random_prompts([20]), PARAMS)
    held, as_floats, wider = caplog.messages
    assert held.endswith("13 matrices in Q4_K, 1 matrix in IQ2_XXS.")
    assert as_floats.startswith("Widened to floats")
    assert as_floats.endswith("2 matrices in Q4_K.")
    assert wider == "Widened without loss, to 4.3 bits a weight or less: 1 matrix in IQ2_XXS."
    assert oracle.mean_divergence(folder, results) < 2e-3


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_gives_the_same_bits_and_a_missing_part_is_named(
    quantized, tmp_path, small_first_shard
):
    folder = save_checkpoint(tmp_path, "llama", **WIDE)
    write_gguf(folder, tmp_path / "m.gguf", mixed, split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) > 2
    results = []
    for path in (quantized / "model.gguf", parts[0], parts[1]):
        with open_rig(path, max_logprobs=-1) as rig:
            results.append(fingerprint(rig.generate([[5, 6, 7]], PARAMS)[0]))
    assert results[1:] == results[:1] * 2
    parts[-1].unlink()
    with pytest.raises(StartupError, match=parts[-1].name):
        load(parts[0])
    with pytest.raises(StartupError, match=f"one of {len(parts)} files"):
        load(parts[0].rename(tmp_path / "renamed.gguf"))


def test_sampling_defaults_and_end_tokens_come_from_the_file(tmp_path):
    def edit(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)
        writer.add_eos_token_id(9)
        writer.add_eot_token_id(11)

    model = load(write_gguf(save_checkpoint(tmp_path), tmp_path / "model.gguf", edit=edit))
    assert (model.sampling_defaults["temperature"], model.sampling_defaults["top_k"]) == (0.6, 20)
    assert model.config.eos_ids == [9, 11, 2], "<|im_end|> ends a turn though no setting names it"


def test_gemmas_windows_may_be_listed_by_layer_as_ollama_does(tmp_path):
    def edit(writer):
        writer.add_sliding_window_pattern([True, False])

    path = write_gguf(save_checkpoint(tmp_path, "gemma3"), tmp_path / "model.gguf", edit=edit)
    assert load(path).config.model.windows == (18, 0)


def test_tokens_that_only_pad_the_vocabulary_spell_nothing(quantized):
    assert load(quantized / "model.gguf").tokenizer.spellings == load(quantized).tokenizer.spellings


def test_a_file_that_is_quantized_is_not_quantized_again(quantized):
    with pytest.raises(StartupError, match="quantized already"):
        load(quantized / "model.gguf", quantization="int4")
    assert load(quantized / "model.gguf", quantization="gguf", load_format="gguf").config.quantization is None


@pytest.mark.slow
def test_it_wakes_with_the_same_weights_once_its_file_is_gone_and_refuses_an_update(quantized, tmp_path):
    path = tmp_path / "sha256-0123"  # Ollama's files have no extension.
    path.write_bytes((quantized / "model.gguf").read_bytes())
    params = SamplingParams(max_tokens=5, seed=1, logprobs=2)
    with ringmill.LLM(path) as llm:
        before = fingerprint(llm.generate("the miller", params, progress=False)[0])
        with pytest.raises(RequestError, match="GGUF file or a quantized checkpoint cannot be updated"):
            llm.update_weights(quantized)
        llm.sleep()
        path.unlink()
        llm.wake_up()
        assert fingerprint(llm.generate("the miller", params, progress=False)[0]) == before


@pytest.mark.slow
def test_a_lone_file_is_served_with_its_template_and_grammars(quantized, tmp_path, tokenizer):
    (tmp_path / "m-Q4_K_M.gguf").write_bytes((quantized / "model.gguf").read_bytes())
    (tmp_path / "mmproj-Q4_K_M.gguf").write_bytes(b"not read")
    with open_server(tmp_path) as server:
        reply = server.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "grain"}],
            extra_body={"structured_outputs": {"choice": ["the wheel", "the river"]}},
        )
    prompt = "<|im_start|>user\ngrain<|im_end|>\n<|im_start|>assistant\n"
    assert reply.usage.prompt_tokens == len(tokenizer.encode(prompt).ids)
    assert reply.choices[0].message.content in ("the wheel", "the river")
    assert reply.choices[0].finish_reason == "stop"


def test_a_scale_that_is_not_finite_is_refused_by_its_tensors_name(quantized, tmp_path):
    data = bytearray((quantized / "model.gguf").read_bytes())
    (stored,) = load(quantized / "model.gguf").tensors["blk.1.ffn_up.weight"].stored
    data[stored.offset : stored.offset + 2] = np.float16("nan").tobytes()
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(StartupError, match=r"blk.1.ffn_up.weight .* NaN"), open_rig(tmp_path / "model.gguf"):
        pass
