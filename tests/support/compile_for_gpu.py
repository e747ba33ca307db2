"""Compiles the Triton kernels for the compute capability given, and prints the shared memory of each."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from ringmill.actors.executor.memory_profile import allocate_all_but_kv
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.tools.check.command import MODELS
from ringmill.tools.random_models import shape, write_random_model


def compile_for(capability):
    """Run the warm-up steps in bf16, with a driver that makes each launch a compilation."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        )
    )
    shared = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_only
    options = {"max_model_len": 1024, "max_num_seqs": 2, "max_num_batched_tokens": 160, "enforce_eager": True}
    models = {name: config | {"vocab_size": 5000} for name, config in MODELS.items()}
    models["olmo2"] = shape("olmo2", 5000, 128, 64, 1, 2, 2, 64)
    with tempfile.TemporaryDirectory() as scratch:
        for name, settings in models.items():
            write_random_model(folder := Path(scratch) / name, settings)
            config = Model.load(str(folder), EngineOptions.checked(options), lambda _: None).config
            narrow = {"backend": "triton", "dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "blocks": 1}
            allocate_all_but_kv(replace(config, **narrow)).warm_up()
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_for(sys.argv[1])))
