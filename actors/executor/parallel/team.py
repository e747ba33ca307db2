"""Runs a list of kernels across threads with no Python in between.

A program is a list of stages, and a stage is a kernel, its arguments and a number of independent pieces.
The pieces of all stages are numbered in one sequence. A thread takes the next number, waits until the earlier
stages are done, and runs that piece. A thread waits only for pieces that another has begun, and never for the
other to arrive. So unlike at an OpenMP barrier, a thread that the system has not scheduled costs nothing.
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

from ringmill.actors.executor.parallel.emitters import I8, I64
from ringmill.actors.executor.parallel.strips import ceil_div
from ringmill.shm.arrays import Bytes, Longs
from ringmill.shm.atomics import compare_and_swap, fetch_add, load_acquire, store_release
from ringmill.shm.compiled import callback, compiled, helper, intrinsic, precompile
from ringmill.shm.counters import IDLED_THREADS

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
# A kernel is called as kernel(job, piece, thread), and finds its arguments at job[0]. None may be a bool,
# which numba lays out one way in memory and another in registers.
Job: TypeAlias = Sequence[Arguments]

# The words of a stage. It has ACROSS * ceil(the number at address EXTENT / GRAIN) pieces, and END is the
# number after its last.
KERNEL, JOB, EXTENT, GRAIN, ACROSS, END = range(6)
_STAGE_WORDS = 6

# The team's shared words. Those that threads contend for lie in different cache lines. Piece numbers only
# grow, from one program to the next, so a late thread cannot take a stale one.
NEXT = 0  # the number of the next piece to be taken
DONE = 16  # how many pieces are done
LIMIT = 32  # the number after the program's last piece
FIRST = 33  # the number of the program's first piece
STAGES = 34  # the address of the program's stages
PULSE = 35  # counts progress that is made outside any program
CLOSED = 36
REST = 37  # the microseconds for which one worker should leave its core to another process
# The word after REST is IDLED_THREADS, which the front writes.
SLEEPERS = 48  # how many workers are asleep

# A waiting thread spins this many times, then yields this many times, and then sleeps.
_SPINS = 4000
_YIELDS = 600
# An idled thread looks this often at whether it has its core back.
_IDLED_MICROSECONDS = 2000

_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_write = types.ExternalFunction("write", types.intp(types.int32, types.uintp, types.uintp))
_read = types.ExternalFunction("read", types.intp(types.int32, types.uintp, types.uintp))


@intrinsic
def _word_at(_: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], I64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _invoke(_: Any, kernel: Any, job: Any, piece: Any, thread: Any) -> Any:
    """Call the kernel at the address `kernel`, with the arguments at the address `job`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = I8.as_pointer()
        function = ir.FunctionType(ir.VoidType(), [pointer, I64, I64]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), [builder.inttoptr(args[1], pointer), *args[2:]])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _store_natively(_: Any, memory: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(memory)(context, builder, args[0]).data
        builder.store(args[1], builder.bitcast(data, args[1].type.as_pointer()))

    return types.void(memory, value), emit


@compiled
def _pack_arguments(job: Bytes, arguments: tuple[Any, ...]) -> None:
    """Write the arguments into `job`, laid out as a kernel reads them."""
    _store_natively(job, arguments)


@helper
def _wait_until_done(shared: Longs, count: int) -> None:
    waits = 0
    while load_acquire(shared, DONE) < count:
        waits += 1
        if waits > _SPINS + _YIELDS:
            _sleep(50)
        elif waits > _SPINS:
            _yield()


@helper
def _is_idled(shared: Longs, thread: int) -> bool:
    """Thread 0, which runs the program, never is."""
    return bool(0 < thread <= load_acquire(shared, IDLED_THREADS))


@helper
def _run_pieces(shared: Longs, thread: int) -> None:
    """Take pieces and run them until none is left to take, or the thread is idled."""
    stage = 0  # its address
    program = -1  # known by the number of its first piece
    begin = 0  # the number of the stage's first piece
    while True:
        number = load_acquire(shared, NEXT)
        if number >= load_acquire(shared, LIMIT) or _is_idled(shared, thread):
            return
        if not compare_and_swap(shared, NEXT, number, number + 1):
            continue
        # The program cannot end without this piece, so its stages hold still from here on.
        if program != shared[FIRST]:
            stage = shared[STAGES]
            program = shared[FIRST]
            begin = shared[FIRST]
        while number >= _word_at(stage, END):
            begin = _word_at(stage, END)
            stage += 8 * _STAGE_WORDS
        _wait_until_done(shared, begin)
        _invoke(_word_at(stage, KERNEL), _word_at(stage, JOB), number - begin, thread)
        fetch_add(shared, DONE, 1)


@helper
def _has_work(shared: Longs) -> bool:
    return bool(load_acquire(shared, NEXT) < load_acquire(shared, LIMIT))


@compiled
def _worker_loop(shared: Longs, thread: int, bell: int, sink: Longs) -> None:
    """A worker thread's whole life. It sleeps in a read of the descriptor `bell`, into sink[1]."""
    while not load_acquire(shared, CLOSED):
        microseconds = load_acquire(shared, REST)
        if thread == 1 and microseconds > 0:
            shared[REST] = 0
            _sleep(microseconds)
        _run_pieces(shared, thread)
        # The next program is usually moments away, and waking a sleeping core takes longer than that.
        yields = 0
        if _is_idled(shared, thread):
            _sleep(_IDLED_MICROSECONDS)
            yields = _YIELDS
        while yields < _YIELDS and not _has_work(shared):
            _yield()
            yields += 1
        if yields == _YIELDS:
            fetch_add(shared, SLEEPERS, 1)
            if not _has_work(shared):
                _read(bell, sink.ctypes.data, 8)
            fetch_add(shared, SLEEPERS, -1)


@compiled
def _run_program(shared: Longs, stages: Longs, bell: int, one: Longs) -> None:
    """Number the pieces, wake as many workers as the widest stage can use, and work with them to the end."""
    first = end = shared[LIMIT]
    widest = 0
    for stage in range(len(stages)):
        pieces = stages[stage, ACROSS] * ceil_div(_word_at(stages[stage, EXTENT], 0), stages[stage, GRAIN])
        end += pieces
        widest = max(widest, pieces)
        stages[stage, END] = end
    shared[FIRST] = first
    shared[STAGES] = stages.ctypes.data
    store_release(shared, LIMIT, end)
    for _ in range(min(load_acquire(shared, SLEEPERS), widest - 1)):
        _write(bell, one.ctypes.data, 8)
    _run_pieces(shared, 0)
    _wait_until_done(shared, end)


@functools.cache
def _compile(kernel: Callable[..., None], kind: Any) -> tuple[Any, int]:
    """The kernel as a C function of arguments of the type `kind`, and the size of those in bytes."""
    context = numba.core.registry.cpu_target.target_context
    size = context.get_abi_sizeof(context.get_value_type(kind))
    return callback(kernel, types.void(types.CPointer(kind), types.int64, types.int64)), size


class Program:
    """Kernels bound to their arrays once, to be run at every step."""

    def __init__(self) -> None:
        self.stages = np.empty((0, _STAGE_WORDS), np.int64)
        self._keep_alive: list[object] = []  # The stages hold only the addresses of these.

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
        _pack_arguments(job, arguments)
        self._keep_alive += [arguments, job, extent]
        stage = [function.address, job.ctypes.data, extent.ctypes.data, grain, across, 0]
        self.stages = np.vstack([self.stages, stage])


class Team:
    """The calling thread and `size - 1` workers, which sleep when there is no program."""

    def __init__(self, size: int, shared: Longs) -> None:
        """`shared` is zeroed words, where a supervisor can see that pieces are being done."""
        self.size = size
        self._shared = shared
        # An eventfd is better than a pipe, because Linux moves a pipe's reader to its writer's core, where
        # the two would only take turns.
        if hasattr(os, "eventfd"):
            self._bell_reader = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
            self._bell_writer = os.dup(self._bell_reader)
        else:
            self._bell_reader, self._bell_writer = os.pipe()
        self._one = np.ones(1, np.int64)
        sink = np.zeros(1, np.int64)
        precompile(_worker_loop, self._shared, 0, self._bell_reader, sink)
        self._workers = [
            threading.Thread(
                target=_worker_loop, args=(self._shared, thread, self._bell_reader, sink), daemon=True
            )
            for thread in range(1, size)
        ]
        for thread in self._workers:
            thread.start()

    def run(self, program: Program) -> None:
        _run_program(self._shared, program.stages, self._bell_writer, self._one)

    def lend_a_core(self, microseconds: int) -> None:
        """Have one worker sleep for this long when it next looks for work. The others take its pieces."""
        self._shared[REST] = microseconds

    def pulse(self) -> None:
        """Show the supervisor that work outside any program is making progress."""
        self._shared[PULSE] += 1

    def close(self) -> None:
        self._shared[CLOSED] = True
        for _ in self._workers:
            os.write(self._bell_writer, self._one.tobytes())
        for thread in self._workers:
            thread.join()
        os.close(self._bell_writer)
        os.close(self._bell_reader)
