"""Whether there is a GPU, and how much of it is left for KV blocks. The front never imports torch to ask."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from ringmill.actors.config import EngineConfig, MemoryProfile
from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.supervisor import actor_environment

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def may_have_a_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(name).exists() for name in _DRIVER_FILES)


def missing_from_triton(model: ModelConfig) -> list[str]:
    """What the model needs that the triton backend has no kernels for."""
    layers = model.layers
    needs = {
        "pooling": model.pooler,
        "short convolutions": any(layer.mixer == "convolution" for layer in layers),
        "the gated delta rule": any(layer.mixer == "delta_rule" for layer in layers),
        "gated attention": model.gated_attention,
        "attention sinks": model.names.sinks,
        "heads of different sizes": len({(layer.kv_heads, layer.head_dim) for layer in layers}) > 1,
        "shared keys": any(layer.keys_from is not None for layer in layers),
        "normed values": model.normed_values,
        "proportional rope": any(layer.rope["rope_type"] == "proportional" for layer in layers),
        "queries that grow with their position": model.query_growth,
        "experts that are chosen by sigmoid": model.experts.scoring == "sigmoid",
        "a scaled residual": model.residual_scale != 1,
        "soft-capping": model.logit_cap,
    }
    return [feature for feature, is_needed in needs.items() if is_needed]


def profile_gpu_memory(config: EngineConfig) -> MemoryProfile:
    """Load the model and run its largest step in a short-lived process, and see what memory is left."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ringmill.actors.executor.memory_profile"],
        input=msgspec.json.encode(config),
        capture_output=True,
        env=actor_environment(),
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace")[-4000:]
        raise StartupError(
            f"A trial run on the GPU failed. --backend torch or --device cpu may work.\n{said}"
        )
    profile = msgspec.json.decode(done.stdout.splitlines()[-1], type=MemoryProfile)
    if profile.refusal:
        raise StartupError(profile.refusal)
    return profile
