"""compressed-tensors, AWQ, GPTQ and FP8, against transformers on the weights that each stands for."""

import re
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file

from ringmill import SamplingParams, StartupError
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support import oracle
from support.adapters import logprob_error, merged, save_adapter
from support.checkpoints import edit_json, save_checkpoint
from support.gguf_files import replace_tensors
from support.live import fingerprint
from support.marks import exhaustive_except
from support.rig import open_rig
from support.triton_backend import SMALL

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
GROUP = 64
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1)


def compressed_tensors(format_name, **arguments):
    """The library itself quantizes, packs and unpacks."""
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format_name)

    def quantize(weight):
        rows, depth = weight.shape
        grid = {"tensor": (1,), "channel": (rows, 1), "group": (rows, depth // GROUP)}
        shape = grid.get(arguments["strategy"], (-(-rows // 48), depth // GROUP))
        levels = 400 if arguments.get("type") == "float" else 1 << arguments["num_bits"] - 1
        state = {"weight": weight, "weight_scale": (1 + torch.rand(shape)) * 0.15 / levels}
        if not arguments.get("symmetric", True):
            state["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}, quantize


def words(fields, bits, places):
    """Pack each run of fields along the last axis into an int32, with field n at bit `bits * places[n]`."""
    runs = fields.reshape(*fields.shape[:-1], -1, len(places))
    return (runs << bits * torch.tensor(places)).sum(-1).to(torch.int32)


def random_integers(weight, bits, groups, symmetric):
    """Codes [depth, columns], with zero points and scales [groups, columns], and their weights."""
    columns, depth = weight.shape
    codes = torch.randint(1 << bits, (depth, columns))
    middle = 1 << bits - 1
    zeros = middle + torch.randint(-2, 3, (depth // GROUP, columns)) * (not symmetric)
    if not symmetric:
        zeros[0, 1] = 0  # In GPTQ's first version this borrows from its neighbour.
    scales = ((1 + torch.rand(zeros.shape)) * 0.06 / middle).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).T


def awq():
    def quantize(weight):
        codes, zeros, scales, values = random_integers(
            weight, 4, torch.arange(weight.shape[1]) // GROUP, False
        )
        evens_first = np.argsort([0, 2, 4, 6, 1, 3, 5, 7]).tolist()
        stored = {"qweight": words(codes, 4, evens_first), "qzeros": words(zeros, 4, evens_first)}
        return stored | {"scales": scales}, values

    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, quantize


def gptq(bits=4, symmetric=False, order="plain", version="gptq"):
    def quantize(weight):
        depth = weight.shape[1]
        groups = torch.arange(depth) // GROUP
        if order != "plain":
            # Matrices with the same input get the same order, unless each is to have its own.
            groups = groups[np.random.default_rng(0 if order == "shared" else len(weight)).permutation(depth)]
        codes, zeros, scales, values = random_integers(weight, bits, groups, symmetric)
        places = list(range(32 // bits))
        stored_zeros = zeros - 1 if version == "gptq" else zeros
        stored = {"qweight": words(codes.T, bits, places).T, "qzeros": words(stored_zeros, bits, places)}
        return stored | {"scales": scales, "g_idx": groups.int()}, values

    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "checkpoint_format": version}, quantize


def fp8():
    def quantize(weight):
        scales = (1 + torch.rand(-(-len(weight) // 128), -(-weight.shape[1] // 128))) / 1000
        factors = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        floats = (weight / factors).to(torch.float8_e4m3fn)
        return {"weight": floats, "weight_scale_inv": scales}, floats.float() * factors

    return {"quant_method": "fp8", "weight_block_size": [128, 128]}, quantize


W4 = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
FLOATS = {"num_bits": 8, "type": "float"}
FORMATS = {
    "w4a16": compressed_tensors("pack-quantized", **W4),
    "w4a16-asymmetric": compressed_tensors("pack-quantized", **W4, symmetric=False),
    "w3a16": compressed_tensors("pack-quantized", **W4 | {"num_bits": 3}),
    "w8a16": compressed_tensors("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8": compressed_tensors("int-quantized", num_bits=8, strategy="channel"),
    "w8a8-asymmetric": compressed_tensors("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "fp8-by-channel": compressed_tensors("float-quantized", **FLOATS, strategy="channel"),
    "fp8-by-tensor": compressed_tensors("float-quantized", **FLOATS, strategy="tensor"),
    "fp8-by-block": compressed_tensors(
        "float-quantized", **FLOATS, strategy="block", block_structure=[48, GROUP]
    ),
    "fp8": fp8(),
    "awq": awq(),
    "gptq": gptq(symmetric=True),
    "gptq-8-bit": gptq(bits=8),
    "gptq-v2": gptq(version="gptq_v2"),
    "gptq-act-order": gptq(order="shared"),
    "gptq-orders-differ": gptq(order="own"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("original"), "llama3", **SHAPE)


def save_both(original, folder, name, change=lambda tensors: None):
    """A quantized checkpoint, a plain one with the same weights, and those weights."""
    torch.manual_seed(0)
    settings, quantize = FORMATS[name]
    plain = {
        key: value for shard in original.glob("*.safetensors") for key, value in load_file(shard).items()
    }
    stored = dict(plain)
    for key in sorted(filter(re.compile(r"_proj\.weight").search, plain)):
        parts, values = quantize(stored.pop(key).float() / 4)
        plain[key] = values.contiguous()
        stored |= {key.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    change(stored)
    for kind, tensors in (("quantized", stored), ("plain", plain)):
        replace_tensors(shutil.copytree(original, folder / kind), tensors)
    edit_json(folder / "quantized" / "config.json", quantization_config=settings)
    return folder / "quantized", folder / "plain", plain


def load(folder):
    return Model.load(str(folder), EngineOptions(), lambda _: None)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_decodes_to_the_weights_that_it_stands_for(original, tmp_path, name):
    quantized, _, weights = save_both(original, tmp_path, name)
    matrices = {
        key: tensor for key, tensor in load(quantized).tensors.items() if key.endswith("_proj.weight")
    }
    assert len(matrices) == 14
    for key, tensor in matrices.items():
        expected = weights[key].numpy()
        found = tensor.read()
        # Floats of 8 bits are rounded to integers, each to within half a step.
        allowed = np.abs(expected).max() / 250 if name.startswith("fp8") else 1e-7
        np.testing.assert_allclose(found, expected, rtol=0, atol=allowed)
        some = tensor.read_rows(3, 53).values(tensor.layout)
        np.testing.assert_array_equal(
            some, found[3:53] if tensor.order is None else found[3:53, tensor.order]
        )


@pytest.mark.parametrize("name", ["w4a16", "w8a8", "fp8", "awq", "gptq-act-order", "gptq-orders-differ"])
@pytest.mark.slow
def test_the_engine_stays_close_and_depends_on_the_request_alone(original, tmp_path, name, caplog):
    quantized, plain, _ = save_both(original, tmp_path, name)
    prompts = oracle.random_prompts([1, 9, 40])
    with open_rig(quantized, max_logprobs=-1, enable_prefix_caching=False, max_num_seqs=4, threads=2) as rig:
        together = rig.generate(prompts, PARAMS)
        alone = [rig.generate([prompt], PARAMS)[0] for prompt in prompts]
    assert list(map(fingerprint, together)) == list(map(fingerprint, alone))
    assert oracle.mean_divergence(plain, together) < 2e-3
    assert ("Widened to floats" in caplog.text) == (name == "gptq-orders-differ")
    assert ("Rounded to 8-bit integers" in caplog.text) == (name == "fp8")


@pytest.mark.parametrize(
    "name", exhaustive_except(["gptq-act-order"], [name for name in FORMATS if "fp8" not in name])
)
@pytest.mark.slow
@pytest.mark.gpu
def test_the_triton_backend_runs_a_formats_own_weights_under_an_adapter(original, tmp_path, name):
    quantized, plain, _ = save_both(original, tmp_path, name)
    adapter = save_adapter(plain, tmp_path / "adapter", r=3, target_modules=["k_proj", "down_proj"])
    params = SamplingParams(max_tokens=1, logprobs=20, adapter="adapter")
    with open_rig(quantized, lora_modules={"adapter": adapter}, **SMALL) as rig:
        (result,) = rig.generate(oracle.random_prompts([9]), params)
    assert (
        logprob_error(merged(plain, adapter), result) < 1e-3 < logprob_error(oracle.reference(plain), result)
    )


@pytest.mark.parametrize(
    ("name", "part", "spoil", "message"),
    [
        ("awq", "qzeros", lambda tensor: None, "has no qzeros"),
        ("awq", "qweight", lambda tensor: tensor[1:], r"qweight that is I32 \[191, 16\]"),
        ("gptq", "g_idx", torch.zeros_like, "does not give 64 weights to each group"),
        ("w4a16", "weight_scale", lambda tensor: tensor.repeat(1, 5), "fits no group size"),
    ],
)
def test_a_matrix_whose_parts_do_not_fit_is_named(original, tmp_path, name, part, spoil, message):
    def change(tensors):
        key = f"model.layers.1.mlp.down_proj.{part}"
        if (spoiled := spoil(tensors.pop(key))) is not None:
            tensors[key] = spoiled

    with pytest.raises(StartupError, match=f"model.layers.1.mlp.down_proj.*{message}"):
        load(save_both(original, tmp_path, name, change)[0])
