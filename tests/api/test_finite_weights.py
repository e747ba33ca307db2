"""Weights that are NaN or infinite are refused by name."""

import json
import math
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

import ringmill
from ringmill import RequestError, SamplingParams, StartupError
from ringmill.actors.model.stored import StoredTensor
from ringmill.loading import finite, weights
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support.live import fingerprint
from support.rig import open_rig

MATRIX = "model.layers.1.mlp.down_proj.weight"
NORM = "model.norm.weight"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def load(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), print)


def spoiled_copy(source, folder, name, value, dtype=torch.float32):
    """Returns the file and the tensor, whose last value is now `value`."""
    shutil.copytree(source, folder)
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = load_file(source / path.name)
    tensors[name] = tensors[name].to(dtype, copy=True)
    tensors[name].view(-1)[-1] = value
    save_file(tensors, path)
    return path, tensors[name]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "value", "word"), [(MATRIX, math.nan, "NaN"), (NORM, -math.inf, "infinity")]
)
def test_a_start_and_an_update_name_the_tensor(tiny, tmp_path, monkeypatch, dtype, name, value, word):
    monkeypatch.setattr(finite, "_CHUNK_VALUES", 1000)
    path, tensor = spoiled_copy(tiny, tmp_path / "model", name, value, dtype)
    for backend in ("cpu", "torch", "triton"):
        with pytest.raises(StartupError, match=f"{path}, {name} contains {word}"):
            ringmill.LLM(path.parent, backend=backend, device="cpu")
    sources = [path.parent, {name: tensor}]
    if dtype != torch.bfloat16:
        sources.append({name: tensor.numpy()})
    model = load(tiny)
    for source in sources:
        with pytest.raises(RequestError, match=f"unchanged. {name} contains {word}"):
            weights.stage(model, source, None)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("value", [65519.0, -65520.0, 3.39e38, 3.4e38])
def test_a_value_is_refused_exactly_when_torch_rounds_it_to_infinity(tiny, tmp_path, dtype, value):
    path, tensor = spoiled_copy(tiny, tmp_path / "model", MATRIX, value)
    load(path.parent)  # That this passed must not excuse a narrower dtype.
    if tensor.to(getattr(torch, dtype)).isfinite().all():
        load(path.parent, dtype=dtype)
        return
    with pytest.raises(StartupError, match=f"{MATRIX} .* infinity in {dtype}"):
        load(path.parent, dtype=dtype)
    with pytest.raises(RequestError, match=f"{MATRIX} .* infinity in {dtype}"):
        weights.stage(load(tiny, dtype=dtype), {MATRIX: tensor}, None)


def test_a_large_value_that_is_never_rounded_is_accepted(tiny, tmp_path):
    for name, options in ((NORM, {}), (MATRIX, {"quantization": "int8"})):
        path, _ = spoiled_copy(tiny, tmp_path / name, name, 1e5)
        load(path.parent, dtype="float16", **options)


@pytest.mark.parametrize(
    ("variant", "part", "options", "is_rounded"),
    [
        ("qwen3.5-moe", "linear_attn.in_proj_a.weight", {"quantization": "int8"}, True),
        ("qwen3.5-moe", "mlp.shared_expert_gate.weight", {"quantization": "int8"}, True),
        ("qwen3.5-moe", "linear_attn.conv1d.weight", {}, False),
        ("lfm2", "conv.conv.bias", {"backend": "torch"}, False),
        ("gpt-oss", "mlp.experts.down_proj_bias", {}, False),
        ("gpt-oss", "mlp.experts.down_proj_bias", {"backend": "torch"}, True),
        ("gpt-oss", "mlp.experts.down_proj", {}, True),
    ],
)
def test_gates_filters_and_experts_must_fit_the_type_that_they_are_kept_in(
    checkpoint, tmp_path, variant, part, options, is_rounded
):
    path, _ = spoiled_copy(checkpoint(variant), tmp_path / "model", f"model.layers.0.{part}", 1e5)
    with pytest.raises(StartupError, match=f"{part} .* infinity in float16") if is_rounded else nullcontext():
        load(path.parent, dtype="float16", **options)


def test_a_warm_start_reads_no_matrix(tiny, monkeypatch):
    load(tiny)
    sizes = []
    read = StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: sizes.append(tensor.shape) or read(tensor))
    load(tiny)
    assert set(sizes) == {(72,)}, "only the norms"


def test_a_refused_update_leaves_even_its_good_tensors_out(llm):
    params = SamplingParams(max_tokens=4, seed=0, logprobs=2)
    expected = fingerprint(llm.generate("the", params)[0])
    with pytest.raises(RequestError, match=f"{MATRIX} contains NaN"):
        llm.update_weights({NORM: torch.zeros(72), MATRIX: torch.full((72, 100), math.nan)})
    assert (llm.weight_version, fingerprint(llm.generate("the", params)[0])) == (0, expected)


def test_an_overflow_from_finite_weights_is_not_blamed_on_the_request(tiny, tmp_path):
    path, _ = spoiled_copy(tiny, tmp_path / "model", "model.layers.0.input_layernorm.weight", 3e38)
    with open_rig(path.parent) as rig:
        sample, search, biased = (
            rig.submit([[5, 6, 7]], SamplingParams(**fields))
            for fields in ({}, {"n": 2, "use_beam_search": True}, {"logit_bias": {5: 1}})
        )
        rig.run_dry()
    for request in (sample, search, biased):
        assert "logits are NaN" in str(request.error)
        assert ("masks" in str(request.error)) == (request is biased)
