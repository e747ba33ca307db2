"""Models at their published sizes. RINGMILL_TRUE_SIZES=1 also runs them, in minutes and 14 GB of memory."""

import gc
import math
import os
import shutil
from pathlib import Path

import pytest
from transformers.core_model_loading import revert_weight_conversion

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.safetensors import with_canonical_names
from ringmill.actors.model.stored import StoredTensor
from ringmill.loading.config import interpret_settings
from ringmill.loading.inventory import Inventory
from support import oracle
from support.published import PUBLISHED
from support.published_folders import (
    cut,
    generate,
    largest_error,
    save_folder,
    text_of,
    to_mxfp4,
    without_weights,
)

# What else must be cut for transformers to fit in that memory, in float32.
TO_FIT = {
    "Qwen3.6-27B": {"vocab_size": 65536},
    "Qwen3.5-35B-A3B": {"vocab_size": 65536, "num_experts": 64},
    "gemma-4-31B": {"vocab_size": 65536},
    "gpt-oss-20b": {"vocab_size": 65536},
}


def zeros_as_saved(model):
    """A checkpoint with the names and shapes that `save_pretrained` would write."""
    tensors = {}
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        zeros = StoredTensor(Path("/dev/zero"), 0, "bfloat16", tuple(tensor.shape))
        tensors.update(with_canonical_names(name, zeros))
    return Checkpoint("zeros", tensors)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_of_the_text_is_taken_by_its_name_and_shape(name):
    config, _ = PUBLISHED[name]
    theirs = without_weights(config)
    ours = interpret_settings(config, Path(name))
    taken = Inventory(ours, zeros_as_saved(theirs)).tensors

    expected = sum(tensor.numel() for tensor in theirs.get_decoder().state_dict().values())
    head = theirs.get_output_embeddings().weight
    if head is not theirs.get_input_embeddings().weight:
        expected += head.numel()
    assert sum(math.prod(tensor.shape) for tensor in taken.values()) == expected


@pytest.mark.skipif(not os.environ.get("RINGMILL_TRUE_SIZES"), reason="RINGMILL_TRUE_SIZES is not set")
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_a_few_layers_match_transformers_past_the_window(tmp_path, name):
    config = cut(name, **TO_FIT.get(name, {}))
    text = text_of(config)
    length = (text.get("sliding_window") or 100) + 40
    # The ids that stand for images and sounds come last.
    (prompt,) = oracle.random_prompts([length], vocabulary=int(0.98 * text["vocab_size"]))
    is_quantized = "quantization_config" in config
    try:
        save_folder(tmp_path, config, to_mxfp4 if is_quantized else None)
        gc.collect()  # Each of these steps leaves gigabytes in cycles.
        result = generate(tmp_path, prompt, kv_cache_memory_bytes="512MiB")
        gc.collect()
        error = largest_error(tmp_path, result)
    finally:
        gc.collect()
        shutil.rmtree(tmp_path)
    print(f"{name}: the largest error of a logprob is {error:.1e}")
    # The kernels for quantized matrices round the activations to 8 bits.
    assert error < (0.02 if is_quantized else 1e-3)
