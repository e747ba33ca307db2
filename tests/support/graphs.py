"""CUDA graphs as the interpreter can imitate them, so that code which only works eagerly fails without a GPU.

As in a real graph, a replay runs no Python of the function's. It repeats the captured launches, with the very
tensors and numbers that they had. Reading a tensor's value during the capture is an error, and the memory
that the capture allocated holds nothing of use once a replay has ended.
"""

import functools
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_WAITS_FOR_THE_DEVICE = (
    torch.ops.aten._local_scalar_dense,
    torch.ops.aten.nonzero,
    torch.ops.aten.lift_fresh,
)


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []
        self.allocated = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in _WAITS_FOR_THE_DEVICE, f"{op} cannot be captured"
        call = functools.partial(op, *args, **kwargs or {})
        result = call()
        if op._schema.is_mutable:
            self.launches.append(call)
        elif not op.is_view:
            self.allocated += [each for each in tree_leaves(result) if each.is_floating_point()]
            if "empty" not in op.__name__:
                self.launches.append(functools.partial(_repeat, call, result))
        return result

    def replay(self):
        for launch in self.launches:
            launch()
        for tensor in self.allocated:
            tensor.fill_(torch.nan)


def _repeat(call, result):
    for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        old.copy_(new)


@contextmanager
def _kernels_listed_in(launches):
    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **kwargs: launches.append(functools.partial(run, *args, **kwargs))
    try:
        yield
    finally:
        InterpretedFunction.run = run


def capture(function):
    """In place of `Graphs.add`."""
    with _kernels_listed_in([]):
        function()
    graph = _Capture()
    with _kernels_listed_in(graph.launches), graph:
        function()
    return graph.replay
