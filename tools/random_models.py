"""Real checkpoints with random weights, for measuring and checking with no download."""

import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ringmill.actors.model.checkpoint import BlankCheckpoint
from ringmill.actors.model.parameters import NullStorage, Parameters
from ringmill.actors.model.safetensors import SINGLE_FILE, write_safetensors
from ringmill.actors.model.stored import converted
from ringmill.loading.config import read_model_config
from ringmill.loading.families import FAMILIES
from ringmill.loading.finding import find_model
from ringmill.shm.arrays import Array
from ringmill.shm.cache import cache_root
from ringmill.tools.bench.workloads import SMOL, TOY

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_DISTINCT_VALUES = 4_000_037  # A larger tensor repeats them.
_UNFINISHED_PREFIX = "unfinished-model-"
_ABANDONED_AFTER_SECONDS = 3600  # Writing the largest model takes far less.


def shape(kind: str, *sizes: int, **settings: Any) -> dict[str, Any]:
    """A config.json for the model type `kind`. `sizes` are in the order of _SIZES."""
    usual = {"model_type": kind, "architectures": [FAMILIES[kind].architecture], "dtype": "bfloat16"}
    return usual | {"bos_token_id": 1, "eos_token_id": 2} | dict(zip(_SIZES, sizes, strict=True)) | settings


SHAPES = {
    # This one needs so little arithmetic that an engine's own overhead shows.
    TOY: shape("llama", 2048, 64, 128, 2, 2, 1, 32, max_position_embeddings=2048, dtype="float32"),
    "random-qwen3-0.6b": shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True),
    "random-qwen3.5-0.8b": shape(
        "qwen3_5_text",
        *(248320, 1024, 3584, 24, 8, 2, 256),
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        max_position_embeddings=262144,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        tie_word_embeddings=True,
    ),
    "random-qwen3-8b": shape("qwen3", 151936, 4096, 12288, 36, 32, 8, 128),
    # This one is small enough for Triton's interpreter. Unlike the toy, it needs no tokenizer from the hub.
    "random-qwen3-tiny": shape("qwen3", 300, 64, 128, 1, 2, 1, 32, max_position_embeddings=256),
}


def random_model(name: str, progress: Callable[[str], None]) -> Path:
    """The folder of one of SHAPES, which is written to the cache when it is first needed."""
    folder = cache_root() / name
    if not folder.exists():
        progress(f"Writing random weights to {folder}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        _delete_abandoned_models(folder.parent)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_UNFINISHED_PREFIX) as scratch:
            unfinished = Path(scratch) / name
            write_random_model(unfinished, SHAPES[name])
            if name == TOY:
                source = find_model(SMOL, None, progress)
                for file in ("tokenizer.json", "tokenizer_config.json"):
                    shutil.copyfile(source / file, unfinished / file)
            with suppress(OSError):  # Another process may have been quicker.
                unfinished.rename(folder)
    return folder


def _delete_abandoned_models(cache: Path) -> None:
    """A process that is killed while it writes a model leaves gigabytes behind."""
    for unfinished in cache.glob(f"{_UNFINISHED_PREFIX}*"):
        with suppress(OSError):  # Another process may be deleting it too.
            if time.time() - unfinished.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(unfinished)


def write_random_model(folder: Path, config: dict[str, Any], spread: float = 0.02) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _numbered_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    model = read_model_config(folder)
    recorder = BlankCheckpoint(config["dtype"])
    random = np.random.default_rng(0)
    Parameters(model, recorder, NullStorage())

    def make(name: str) -> Array:
        tensor = recorder.used[name]
        count = math.prod(tensor.shape)
        values = spread * random.standard_normal(min(count, _DISTINCT_VALUES), np.float32)
        is_norm_weight = len(tensor.shape) == 1 and name.endswith(".weight")
        is_offset = is_norm_weight and not name.endswith(f".{model.names.delta_norm}.weight")
        is_factor = is_norm_weight or name.endswith(("scale", "scalar"))
        mean = 1.0 if is_factor else 0.0
        if is_offset:
            mean -= model.norm_offset
        return np.resize(converted(values + mean, tensor.dtype), count)

    with (folder / SINGLE_FILE).open("wb") as file:
        write_safetensors(file, recorder.used, make)


def _numbered_tokenizer(size: int) -> Tokenizer:
    """The bytes, and then tokens that spell their own ids."""
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"<{token}>" for token in range(256, size)]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
