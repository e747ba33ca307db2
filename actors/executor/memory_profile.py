"""Measures how much of the GPU is left for KV blocks, in a process that ends before the actors start.

The scheduler and the front need the number of blocks before they begin, and neither imports torch.
It reads an EngineConfig as JSON, and prints a MemoryProfile.
"""

import os
import sys
from pathlib import Path

import msgspec
import numpy as np
import torch

from ringmill.actors.config import EngineConfig, MemoryProfile
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.backends.gpu.requirements import check_bfloat16, check_c_compiler
from ringmill.actors.executor.backends.tensors import TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.runner import prepare_triton
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.table import Table

_CONTEXT_BYTES = 512 << 20  # what CUDA has taken by the time that it can be asked
_REFERENCE_STEP_BYTES = 4 << 30  # an allowance for a step of the `torch` backend, which is not measured


def allocate_all_but_kv(config: EngineConfig) -> object:
    """Take all the memory that the engine will, but for its KV blocks. Returns what holds it."""
    checkpoint = Checkpoint.open(Path(config.folder))
    if config.backend == "torch":
        storage = TorchStorage(config, blank=True)
        weights = Parameters(config.model, checkpoint, storage)
        activations = storage.vector(np.zeros(_REFERENCE_STEP_BYTES // 4, np.float32))
        return weights, activations
    from ringmill.actors.executor.backends.gpu.host_backend import TritonBackend
    from ringmill.actors.executor.backends.gpu.runner import DeviceRunner
    from ringmill.actors.executor.backends.gpu.storage import DeviceStorage

    table = Table.private(config.slots, config.max_model_len, config.block_size)
    batch = Batch.create(config, table)
    space = Workspace.create(config, table)
    team = Team(1, np.zeros(64, np.int64))
    holder: TritonBackend | DeviceRunner
    if config.model.pooler:
        holder = TritonBackend(config, batch, space.logits, team)
    else:
        holder = DeviceRunner(config, batch, space, team, lambda _: {})
    holder.model.storage = DeviceStorage(config, blank=True)
    holder.load(checkpoint, lambda _: None)
    return holder


def profile_memory(config: EngineConfig) -> MemoryProfile:
    if not torch.cuda.is_available():
        return MemoryProfile(found=False)
    check_bfloat16(config)
    if config.backend == "triton":
        prepare_triton(config)
        check_c_compiler()
    before, total = torch.cuda.mem_get_info()
    try:
        held = allocate_all_but_kv(config)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"Too little GPU memory: the weights and one step do not fit in the free {before / 2**30:.1f} "
            "GiB. Use a smaller model, or lower --max-num-seqs or --max-num-batched-tokens."
        ) from None
    # torch's allocator keeps what the largest step took, so what is free now is what stays free.
    free, _ = torch.cuda.mem_get_info()
    del held
    return MemoryProfile(found=True, total=total, free=free, taken=before - free + _CONTEXT_BYTES)


if __name__ == "__main__":
    try:
        answer = profile_memory(msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig))
    except StartupError as error:
        answer = MemoryProfile(found=True, refusal=str(error))
    print("\n" + msgspec.json.encode(answer).decode(), flush=True)
    os._exit(0)
