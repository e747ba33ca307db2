"""Reads the `quantization_config` of config.json. What would change the arithmetic unseen is refused."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import Compression
from ringmill.loading.families import Settings

_INSTEAD = (
    "It loads GGUF, compressed-tensors, AWQ, GPTQ, FP8 and gpt-oss's MXFP4. "
    "Or use the model's 16-bit safetensors, with --quantization int4 or int8 to save memory."
)
_COMPRESSED_TENSORS_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "naive-quantized",
    "pack-quantized",
)


def read_compression(given: Settings) -> Compression:
    method = str(given.get("quant_method")).lower()
    match method:
        case "awq":
            _check(method, "version", str(given.get("version") or given.get("format") or "gemm"), "gemm")
            _check(method, "bits", given.get("bits", 4), 4)
            blocks = [(1, given.get("group_size", 128))]
        case "gptq":
            method = given.get("checkpoint_format") or given.get("format") or "gptq"
            _check("gptq", "checkpoint_format", method, "gptq", "gptq_v2")
            _check("gptq", "rotation", given.get("rotation"), None)
            # Some layers may have settings of their own.
            groups = [given, *(given.get("dynamic") or {}).values()]
            blocks = [(1, group.get("group_size", 128)) for group in groups]
        case "fp8" | "fbgemm_fp8":
            method = "fp8"
            blocks = [given.get("weight_block_size") or (128, 128)]
        case "mxfp4":
            blocks = []
        case "compressed-tensors":
            blocks = list(_compressed_tensors_blocks(given))
        case _:
            raise StartupError(
                f"The model is quantized by {method:.100}, which ringmill cannot load. {_INSTEAD}"
            )
    # A size of -1 stands for a whole row, which is always allowed for.
    return msgspec.convert(
        {"method": method, "blocks": [each for each in blocks if min(each) > 0]}, Compression
    )


def _compressed_tensors_blocks(given: Settings) -> Iterator[Any]:
    method = "compressed-tensors"
    _check(method, "transform_config", given.get("transform_config") or None, None)
    _check(method, "sparsity", (given.get("sparsity_config") or {}).get("format", "dense"), "dense")
    for group in (given.get("config_groups") or {}).values():
        _check(method, "format", group.get("format") or given.get("format"), *_COMPRESSED_TENSORS_FORMATS)
        weights = group.get("weights") or {}
        if weights.get("type") == "float":
            _check(method, "num_bits of floats", weights.get("num_bits"), 8)
        yield weights.get("block_structure") or (1, weights.get("group_size") or -1)


def _check(method: str, name: str, value: object, *allowed: object) -> None:
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise StartupError(
            f"The model is quantized by {method} with the {name} {value!r:.100}, which ringmill cannot load. "
            f"{_INSTEAD}"
        )
