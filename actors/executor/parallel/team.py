"""Runs a list of kernels across threads with no Python in between.

A program is a list of stages, and a stage is a kernel, its arguments and a number of independent pieces.
The pieces of all stages are numbered in one line. A thread takes the next number, waits until the earlier
stages are done, and runs that piece. So no thread is ever waited for, only work that one has begun: a
thread that the system has not scheduled costs nothing, which an OpenMP barrier cannot say.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types

from ringmill.shm.arrays import Bytes, Longs
from ringmill.shm.atomics import compare_and_swap, fetch_add, load_acquire, store_release
from ringmill.shm.compiled import callback, compiled, helper, intrinsic, precompile

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
# A kernel is called as kernel(job, piece, thread), and finds its arguments at job[0]. None may be a bool,
# which numba lays out one way in memory and another in registers.
Job: TypeAlias = Sequence[Arguments]

# A stage has ACROSS x ceil(the number at address EXTENT / GRAIN) pieces, and they end at number END.
KERNEL, JOB, EXTENT, GRAIN, ACROSS, END = range(6)
# The team's shared words, a cache line apart. Numbers only grow, so a late thread cannot take a stale one.
NEXT, DONE, LIMIT, FIRST, STAGES, PULSE, CLOSED, SLEEPERS = 0, 16, 32, 33, 34, 35, 36, 48
_STAGE_WORDS = 6
_SPINS, _YIELDS = 4000, 600

_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_write = types.ExternalFunction("write", types.intp(types.int32, types.uintp, types.uintp))
_read = types.ExternalFunction("read", types.intp(types.int32, types.uintp, types.uintp))


@intrinsic
def _word_at(_: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _invoke(_: Any, kernel: Any, job: Any, piece: Any, thread: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        function = ir.FunctionType(ir.VoidType(), [pointer, ir.IntType(64), ir.IntType(64)]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), [builder.inttoptr(args[1], pointer), *args[2:]])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _store_natively(_: Any, memory: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(memory)(context, builder, args[0]).data
        builder.store(args[1], builder.bitcast(data, args[1].type.as_pointer()))

    return types.void(memory, value), emit


@compiled
def _capture(job: Bytes, arguments: tuple[Any, ...]) -> None:
    _store_natively(job, arguments)


@helper
def _await_done(shared: Longs, count: int) -> None:
    waits = 0
    while load_acquire(shared, DONE) < count:
        waits += 1
        if waits > _SPINS + _YIELDS:
            _sleep(50)
        elif waits > _SPINS:
            _yield()


@helper
def _work(shared: Longs, thread: int) -> None:
    stage, program, begin = 0, -1, 0
    while True:
        number = load_acquire(shared, NEXT)
        if number >= load_acquire(shared, LIMIT):
            return
        if not compare_and_swap(shared, NEXT, number, number + 1):
            continue
        # The program cannot end without this piece, so its stages hold still from here on.
        if program != shared[FIRST]:
            stage, program, begin = shared[STAGES], shared[FIRST], shared[FIRST]
        while number >= _word_at(stage, END):
            begin = _word_at(stage, END)
            stage += 8 * _STAGE_WORDS
        _await_done(shared, begin)
        _invoke(_word_at(stage, KERNEL), _word_at(stage, JOB), number - begin, thread)
        fetch_add(shared, DONE, 1)


@helper
def _has_work(shared: Longs) -> bool:
    return bool(load_acquire(shared, NEXT) < load_acquire(shared, LIMIT))


@compiled
def _help(shared: Longs, thread: int, bell: int, sink: Longs) -> None:
    while not load_acquire(shared, CLOSED):
        _work(shared, thread)
        # The next program is usually moments away, and waking a sleeping core takes longer than that.
        yields = 0
        while yields < _YIELDS and not _has_work(shared):
            _yield()
            yields += 1
        if yields == _YIELDS:
            fetch_add(shared, SLEEPERS, 1)
            if not _has_work(shared):
                _read(bell, sink.ctypes.data, 8)
            fetch_add(shared, SLEEPERS, -1)


@compiled
def _lead(shared: Longs, stages: Longs, bell: int, one: Longs) -> None:
    """Number the pieces, wake as many helpers as the widest stage can use, and work with them to the end."""
    first = end = shared[LIMIT]
    widest = 0
    for stage in range(len(stages)):
        pieces = stages[stage, ACROSS] * -(-_word_at(stages[stage, EXTENT], 0) // stages[stage, GRAIN])
        end, widest = end + pieces, max(widest, pieces)
        stages[stage, END] = end
    shared[FIRST], shared[STAGES] = first, stages.ctypes.data
    store_release(shared, LIMIT, end)
    for _ in range(min(load_acquire(shared, SLEEPERS), widest - 1)):
        _write(bell, one.ctypes.data, 8)
    _work(shared, 0)
    _await_done(shared, end)


@functools.cache
def _compile(kernel: Callable[..., None], kind: Any) -> tuple[Any, int]:
    context = numba.core.registry.cpu_target.target_context
    size = context.get_abi_sizeof(context.get_value_type(kind))
    return callback(kernel, types.void(types.CPointer(kind), types.int64, types.int64)), size


class Program:
    """Kernels bound to their arrays once, to be run at every step."""

    def __init__(self) -> None:
        self.stages = np.empty((0, _STAGE_WORDS), np.int64)
        self._alive: list[object] = []  # the stages hold bare addresses

    def add(
        self,
        kernel: Callable[[Job[Arguments], int, int], None],
        arguments: Arguments,
        extent: Longs,
        *,
        grain: int = 1,
        across: int = 1,
    ) -> None:
        """Append a stage of `across` pieces for every `grain` of whatever extent[0] is when it runs."""
        function, size = _compile(kernel, numba.typeof(arguments))
        job = np.empty(size, np.uint8)
        _capture(job, arguments)
        self._alive += [arguments, job, extent]
        stage = [function.address, job.ctypes.data, extent.ctypes.data, grain, across, 0]
        self.stages = np.vstack([self.stages, stage])


class Team:
    """The calling thread and `size - 1` helpers, which sleep when there is no program."""

    def __init__(self, size: int, shared: Longs) -> None:
        """`shared` is zeroed words, where a supervisor can see that pieces are being done."""
        self.size, self._shared = size, shared
        # Linux moves a pipe's reader to its writer's core, where it would only take turns with it.
        if hasattr(os, "eventfd"):
            self._listen = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
            self._press = os.dup(self._listen)
        else:
            self._listen, self._press = os.pipe()
        self._one, sink = np.ones((2, 1), np.int64)
        precompile(_help, self._shared, 0, self._listen, sink)
        self._helpers = [
            threading.Thread(target=_help, args=(self._shared, thread, self._listen, sink), daemon=True)
            for thread in range(1, size)
        ]
        for thread in self._helpers:
            thread.start()

    def run(self, program: Program) -> None:
        _lead(self._shared, program.stages, self._press, self._one)

    def pulse(self) -> None:
        """Show progress in work that is done some other way."""
        self._shared[PULSE] += 1

    def close(self) -> None:
        self._shared[CLOSED] = True
        for _ in self._helpers:
            os.write(self._press, self._one.tobytes())
        for thread in self._helpers:
            thread.join()
        os.close(self._press)
        os.close(self._listen)
