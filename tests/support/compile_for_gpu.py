"""Compiles the Triton kernels in bf16 for a GPU that is not here, and prints the most shared memory of each.

Its arguments are a compute capability, and then cases: a name from real_shapes.py with any of `+int4` and
`+adapters`, a name from layouts.py, or `sampling`.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.linear import Groups, Matmuls
from ringmill.actors.executor.backends.gpu.model import DeviceModel
from ringmill.actors.executor.backends.gpu.sampler import DeviceSampler
from ringmill.actors.executor.backends.gpu.storage import DeviceStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import BlankCheckpoint
from ringmill.actors.model.pooler import Pooler
from ringmill.loading.config import read_model_config
from ringmill.shm.table import Table
from support.layouts import LAYOUTS, as_weights
from support.real_shapes import SHAPES


def compile_in_place_of_launching(capability, found):
    """Each kernel that is then launched is put in the list `found`."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        assert min(grid) > 0
        assert max(grid[1:], default=0) <= 65535, "CUDA launches no such grid"
        found.append(run(kernel, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only


def config_for(name, *features):
    """On torch's `meta` device, where tensors have shapes and no memory."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(SHAPES[name]))
        model = read_model_config(Path(scratch))
    if model.is_encoder:
        model = replace(model, pooler=Pooler(("mean",), (), 512))
    return EngineConfig(
        model_name=name,
        folder="",
        model=model,
        eos_ids=[],
        backend="triton",
        device="meta",
        dtype="bfloat16",
        quantization="int4" if "int4" in features else None,
        kv_cache_dtype="bfloat16",
        enforce_eager=True,
        threads=1,
        max_model_len=512,
        max_num_seqs=64,
        max_num_batched_tokens=4096,
        block_size=16,
        blocks=2,
        prefix_caching=True,
        max_logprobs=20,
        logits_processors=[],
        speculation=not model.is_encoder,
        max_loras=16 if "adapters" in features else 0,
        max_lora_rank=512,
        adapter_room=1 << 20,
    )


def open_model(config, logit_rows):
    table = Table.private(config.slots, config.max_model_len, config.block_size)
    batch = Batch.create(config, table)
    return table, batch, DeviceModel(config, batch, Team(1, np.zeros(64, np.int64)), None, logit_rows)


def run_model(name, *features):
    config = config_for(name, *features)
    *_, model = open_model(config, config.max_sampled_rows)
    model.storage = DeviceStorage(config, blank=True)
    model.load(BlankCheckpoint("bfloat16"), lambda _: None)
    model.warm_up()


def run_layout(name):
    """As a matrix of the 8B shape, by one row and by few and many, and as experts."""
    config = config_for("qwen3-8b")
    matrix = DeviceStorage(config, blank=True).matrix([as_weights(LAYOUTS[name], 12288, 4096)] * 2)
    groups = Groups(torch.empty(3, dtype=torch.int64, device="meta"), 4096)
    for rows, own_groups in ((1, None), (16, None), (4096, groups)):
        x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta")
        Matmuls(config.model).multiply_parts(x, matrix, own_groups)


def run_sampling():
    """The sampler reads its results on the host, so it needs memory."""
    config = replace(config_for("qwen3-8b"), device="cpu", max_num_seqs=2, max_num_batched_tokens=2)
    table = Table.private(config.slots, config.max_model_len, config.block_size)
    space = Workspace.create(config, table)
    _, batch, model = open_model(config, len(space.rows) + config.max_sampled_rows)
    DeviceSampler(config, batch, space, model, lambda _: {}).warm_up(Transfers("cpu"))


def compile_cases(capability, cases):
    kernels = []
    compile_in_place_of_launching(capability, kernels)
    for case in cases:
        if case == "sampling":
            run_sampling()
        elif case in LAYOUTS:
            run_layout(case)
        else:
            run_model(*case.split("+"))
    return kernels


if __name__ == "__main__":
    shared = {}
    for kernel in compile_cases(int(sys.argv[1]), sys.argv[2:]):
        assert kernel.asm["cubin"]
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)
    print(json.dumps(shared))
