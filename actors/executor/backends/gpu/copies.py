"""The copies of blocks and of states with which a step begins."""

from torch import Tensor
from triton import cdiv

from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.kernels import kv
from ringmill.shm.arrays import Ints

_CHUNK = 4096


def copy_rows(transfers: Transfers, memory: Tensor, copies: Ints) -> None:
    """Make copies[any, 2] (from, to) among the rows of `memory`, in that order. From -1 come zeros."""
    if len(copies):
        width = memory.shape[1]
        kv.copy_rows[(cdiv(width, _CHUNK),)](memory, transfers.upload(copies), len(copies), width, _CHUNK)
