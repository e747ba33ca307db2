"""The forms in which the newer families are published: with towers, with fused experts, and quantized."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ringmill import SamplingParams, StartupError
from ringmill.loading.config import interpret_settings
from ringmill.loading.model import Model
from ringmill.loading.weights import stage
from ringmill.options import EngineOptions
from support import oracle
from support.checkpoints import DELTA_RULE, GEMMA4, LLAMA, save_checkpoint
from support.gguf_files import replace_tensors
from support.live import fingerprint
from support.published import MINISTRAL_FP8, QWEN_FP8
from support.published_folders import cut, generate, largest_error, random_model, save_folder, to_mxfp4
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([40])
TINY = LLAMA | {"vocab_size": 403}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 72}
# Every expert is chosen, because rounding that changes a choice would hide all smaller errors.
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
QWEN = TINY | DELTA_RULE | {"head_dim": 256}
GEMMA = TINY | GEMMA4 | {"vocab_size_per_layer_input": 403}
GPT_OSS = TINY | {"hidden_size": 96, "intermediate_size": 160, "sliding_window": 12}
GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 5}


def with_small_towers(config, **changes):
    for name in ("vision_config", "audio_config"):
        if config.get(name):
            config[name] |= changes
    return config


def lfm2_vl():
    return {
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "model_type": "lfm2_vl",
        "projector_hidden_size": 32,
        "text_config": cut("LFM2-1.2B", **TINY, block_ff_dim=100),
        "vision_config": TOWER | {"model_type": "siglip2_vision_model", "num_hidden_layers": 1},
    }


MULTIMODAL = {
    "qwen3_5": with_small_towers(cut("Qwen3.5-0.8B", **QWEN), **QWEN_TOWER),
    "qwen3_5_moe": with_small_towers(cut("Qwen3.5-35B-A3B", **QWEN, **QWEN_EXPERTS), **QWEN_TOWER),
    "gemma4": with_small_towers(cut("gemma-4-E2B", **GEMMA), **TOWER),
    "gemma4_unified": with_small_towers(cut("gemma-4-12B", **GEMMA), mm_embed_dim=32, output_proj_dims=32),
    "mistral3": with_small_towers(cut("Ministral-3-3B", **TINY, head_dim=20), **TOWER, head_dim=16),
    "lfm2_vl": lfm2_vl(),
}


def load(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), lambda _: None)


def add_draft_layer(tensors):
    """Qwen's layer for predicting a second token. Its names end as those of the first layer do."""
    first = "model.language_model.layers.0."
    for name in [name for name in tensors if name.startswith(first)]:
        tensors[name.replace(first, "mtp.layers.0.")] = torch.full_like(tensors[name], torch.nan)
    assert "mtp.layers.0.input_layernorm.weight" in tensors
    tensors["mtp.norm.weight"] = torch.full((72,), torch.nan)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_and_takes_its_trainers_tensors(tmp_path, kind):
    config = MULTIMODAL[kind]
    folder = save_folder(tmp_path, config, add_draft_layer if kind.startswith("qwen") else None)
    assert largest_error(folder, generate(folder, PROMPT)) < 1e-3
    model = load(folder)
    assert any(re.search("vision|visual", name) for name in model.unused_tensors)
    stage(model, random_model(config).state_dict(), None).close()


def test_granite_4_runs_without_mamba_layers_and_experts_and_is_refused_with_them(tmp_path):
    for rope in ("rope", "nope"):
        changes = {"position_embedding_type": rope, "attention_multiplier": 0.5, "mamba_n_heads": 4}
        config = cut("granite-4.0-350m", **TINY, **changes, shared_intermediate_size=52)
        folder = save_folder(tmp_path / rope, config)
        assert largest_error(folder, generate(folder, PROMPT)) < 1e-3
    for change, message in [
        ({"layer_types": ["attention", "mamba"]}, "layer_types has Mamba layers"),
        ({"layer_types": None}, "layer_types has Mamba layers"),
        ({"num_local_experts": 64}, "num_local_experts"),
    ]:
        with pytest.raises(StartupError, match=message):
            interpret_settings(config | change, tmp_path)


def one_by_one(fused, gate, up, down):
    tensors = {}
    for name, tensor in fused.items():
        experts, _, last = name.rpartition(".")
        parts = {"gate_up_proj": (gate, up), "down_proj": (down,)}.get(last, ())
        if not parts:
            tensors[name] = tensor
        for number, expert in enumerate(tensor if parts else ()):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{number}.{part}.weight"] = matrix.clone()
    return tensors


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe", "lfm2-moe", "gemma4-moe"])
def test_experts_give_the_same_bits_fused_and_one_by_one(checkpoint, tmp_path, variant):
    live = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(variant))
    fused = {name: tensor.clone() for name, tensor in live.state_dict().items()}
    parts = ("w1", "w3", "w2") if variant == "lfm2-moe" else ("gate_proj", "up_proj", "down_proj")
    apart = one_by_one(fused, *parts)
    assert len(apart) > len(fused)
    results = []
    for form, tensors in {"fused": fused, "apart": apart}.items():
        replace_tensors(shutil.copytree(checkpoint(variant), tmp_path / form), tensors)
        results.append(generate(tmp_path / form, PROMPT))
    assert fingerprint(results[0]) == fingerprint(results[1])
    oracle.assert_greedy(checkpoint(variant), results[0])


def test_mxfp4_experts_are_what_transformers_makes_of_them_and_stay_4_bit(tmp_path):
    folder = save_folder(tmp_path, cut("gpt-oss-20b", **GPT_OSS), to_mxfp4)
    assert largest_error(folder, generate(folder, PROMPT, backend="torch")) < 1e-3
    # The kernels for quantized matrices round the activations to 8 bits.
    assert 1e-4 < largest_error(folder, generate(folder, PROMPT)) < 0.02
    experts = [tensor for name, tensor in load(folder).tensors.items() if "_blocks" in name]
    assert [tensor.layout.bits_per_weight for tensor in experts] == [4.25] * 2 * 5 * 3


@pytest.mark.parametrize(
    ("part", "spoil", "message"),
    [
        ("blocks", lambda tensor: tensor[:, 1:], r"down_proj_blocks .* the shape \[5, 96, 5, 16\]"),
        ("scales", lambda tensor: tensor.float(), r"down_proj_scales .* bytes of the shape \[5, 96, 5\]"),
        ("scales", lambda tensor: tensor | 255, "down_proj_blocks.* has a scale that is NaN"),
    ],
)
def test_damaged_mxfp4_is_named(tmp_path, part, spoil, message):
    def damage(tensors):
        to_mxfp4(tensors)
        name = f"model.layers.1.mlp.experts.down_proj_{part}"
        tensors[name] = spoil(tensors[name]).contiguous()

    with pytest.raises(StartupError, match=message):
        generate(save_folder(tmp_path, cut("gpt-oss-20b", **GPT_OSS), damage), PROMPT)


def test_mxfp4_rows_must_be_whole_blocks(tmp_path):
    with pytest.raises(StartupError, match=r"multiples of 32, but .* rows of 72"):
        load(save_folder(tmp_path, cut("gpt-oss-20b", **GPT_OSS | {"hidden_size": 72}), to_mxfp4))


def to_fp8(tensors, by_block):
    """Quantize the decoder's projections as Qwen or Mistral has. Returns tensors with the same values."""
    plain = dict(tensors)
    for name in filter(re.compile(r"language_model.*(_proj|_qkv|_z)\.weight").search, plain):
        rows, depth = plain[name].shape
        blocks = (-(-rows // 128), -(-depth // 128)) if by_block else ()
        scales = ((1 + torch.rand(blocks)) / 400).bfloat16()
        factors = torch.kron(scales.float(), torch.ones(128, 128))[:rows, :depth] if by_block else scales
        tensors[name] = (plain[name] / factors).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        if not by_block:
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1).bfloat16()
        plain[name] = tensors[name].float() * factors.float()
    return plain


# So small a delta rule is sensitive to any rounding: --quantization int8 moves its logprobs as far.
@pytest.mark.parametrize(
    ("kind", "settings", "tolerance"), [("mistral3", MINISTRAL_FP8, 0.05), ("qwen3_5_moe", QWEN_FP8, 0.5)]
)
def test_published_fp8_stays_close_to_the_weights_that_it_stands_for(tmp_path, kind, settings, tolerance):
    torch.manual_seed(0)
    plain = save_folder(tmp_path / "plain", MULTIMODAL[kind])
    quantized = shutil.copytree(plain, tmp_path / "quantized")
    tensors = one_by_one(load_file(plain / "model.safetensors"), "gate_proj", "up_proj", "down_proj")
    values = to_fp8(tensors, by_block=bool(settings["weight_block_size"]))
    replace_tensors(plain, values)
    replace_tensors(quantized, tensors)
    (quantized / "config.json").write_text(json.dumps(MULTIMODAL[kind] | {"quantization_config": settings}))
    decoded = {
        name: tensor.read() for name, tensor in load(quantized).tensors.items() if tensor.dtype == "FP8"
    }
    assert len(decoded) == sum(name.endswith("_scale_inv") for name in tensors)
    for name, expected in load(plain).tensors.items():
        if name in decoded:  # The floats are rounded to integers, each to within half a step.
            assert abs(decoded[name] - expected.read()).max() < abs(expected.read()).max() / 250
    assert 1e-4 < largest_error(plain, generate(quantized, PROMPT)) < tolerance


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.01), ("int4", 0.2)])
@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gemma4", "gpt-oss"])
@pytest.mark.slow
def test_quantizing_at_the_start_stays_close_alone_and_batched(tmp_path, variant, quantization, tolerance):
    folder = save_checkpoint(tmp_path, variant, num_experts_per_tok=5)
    prompts = oracle.random_prompts([1, 17, 40])
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=-1)
    options = {"quantization": quantization, "max_logprobs": -1, "enable_prefix_caching": False}
    with open_rig(folder, max_num_seqs=4, **options) as rig:
        together = rig.generate(prompts, params)
        alone = [rig.generate([prompt], params)[0] for prompt in prompts]
    assert list(map(fingerprint, alone)) == list(map(fingerprint, together))
    assert 1e-7 < oracle.mean_divergence(folder, together) < tolerance
