"""Refuses weights that are NaN or infinite, or that would be once they are rounded to the engine's dtype."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import STORAGE, StoredTensor, converted, widened
from ringmill.actors.model.weight_files import DIGESTS_KEPT, WeightFile
from ringmill.shm.arrays import Array
from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry

_CHUNK_VALUES = 1 << 18  # few enough to stay in the CPU's cache


def check_file(file: WeightFile, used: Mapping[str, AnyTensor], config: EngineConfig) -> None:
    """Check the floats that the model takes from a file. A pass is cached, so a warm start reads nothing.

    A quantized tensor checks its own scales as it is decoded.
    """
    floats = {
        name: tensor._replace(descriptor=file.descriptor, interleaved=0)
        for name, tensor in used.items()
        if isinstance(tensor, StoredTensor) and str(tensor.path) == file.path
    }
    rounding = {name: _rounded_dtype(name, tensor, config) for name, tensor in floats.items()}
    passed = cache_root() / "finite" / key_of(file.digest, rounding)
    if read_entry(passed):
        return
    for name, tensor in floats.items():
        for values in _read_in_chunks(tensor):
            if fault := find_fault(name, tensor, values, config):
                raise StartupError(f"In {file.path}, {fault}")
    if file.is_unchanged():
        write_entry(passed, [b"finite"])
        prune(passed.parent, DIGESTS_KEPT)


def find_fault(name: str, tensor: AnyTensor, values: Array, config: EngineConfig) -> str | None:
    """What is wrong with these values of the tensor, if anything. They are contiguous, and may be bytes."""
    peak = _largest_magnitude(values, tensor.dtype)
    size = float(widened(peak)[0])
    if not math.isfinite(size):
        kind = "NaN" if math.isnan(size) else "infinity"
        return f"{name} contains {kind}. Use weights from before their training diverged, or an intact copy."
    dtype = _rounded_dtype(name, tensor, config)
    with np.errstate(over="ignore"):
        rounded = widened(converted(peak, dtype))[0]
    if math.isinf(rounded):
        return f"{name} has a value of size {size:.6g}, which is infinity in {dtype}. Use --dtype float32."
    return None


def _largest_magnitude(values: Array, dtype: str) -> Array:
    """As an array of one value in STORAGE[dtype]. It is NaN if any of them is.

    Without their signs, floats sort as their bits do, with NaN above infinity. That serves for bfloat16,
    which numpy lacks, and for float16, at which it is slow.
    """
    width = np.dtype(STORAGE[dtype]).itemsize
    bits = values.reshape(-1).view(f"u{width}")
    all_but_the_sign = np.iinfo(bits.dtype).max >> 1
    chunks = (bits[at : at + _CHUNK_VALUES] for at in range(0, len(bits), _CHUNK_VALUES))
    peak = max((chunk & all_but_the_sign).max() for chunk in chunks)
    return np.array([peak], bits.dtype).view(STORAGE[dtype])


def _rounded_dtype(name: str, tensor: AnyTensor, config: EngineConfig) -> str:
    """The float type whose range the tensor must fit, as CpuStorage or TorchStorage will keep it."""
    names = config.model.names
    part = name.rpartition(".")[0]
    if names.convolution and part.endswith(f".{names.convolution}"):
        is_rounded = False
    elif len(tensor.shape) == 1:
        is_rounded = config.backend != "cpu" and name.endswith(".bias")
    elif name.endswith("_bias"):  # gpt-oss has those of all its experts in one tensor.
        is_rounded = config.backend != "cpu"
    else:
        # A quantized matrix checks its own scales. Routers and gates are never quantized.
        unquantized = tuple(f".{each}" for each in (names.router, names.mlp_gate, *names.delta_gates))
        is_rounded = not config.quantization or part.endswith(unquantized)
    return config.dtype if is_rounded and config.dtype in STORAGE else "float32"


def _read_in_chunks(tensor: StoredTensor) -> Iterator[Array]:
    count = math.prod(tensor.shape)
    width = tensor.size // count
    for at in range(0, count, _CHUNK_VALUES):
        length = min(_CHUNK_VALUES, count - at)
        yield tensor._replace(offset=tensor.offset + at * width, shape=(length,)).read()
