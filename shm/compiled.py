"""How every kernel is compiled, and where the machine code is kept.

Kernels run without numba's allocator and without the interpreter lock: they work in arrays that their
caller owns, and one that tried to allocate would not compile.
"""

import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import serialize, sigutils
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.extending import intrinsic as numba_intrinsic

from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry
from ringmill.shm.code_keys import code_key, source_has_changed

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

COMPILING = "Compiling kernels, which can take a minute (later starts reuse them)"
# One release makes about a hundred entries of 100 kB, so this leaves room for several side by side.
KERNELS_KEPT = 1000
_UNUSED_KERNEL_SECONDS = 30 * 24 * 3600

_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_compile_listeners: list[Callable[[str], None]] = []


@contextmanager
def announce_compiling(progress: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Within the block, tell `progress` when any thread starts to compile a kernel that the cache lacks.

    It yields a function to use in place of `progress`, which drops a message that repeats the last. So a run
    of kernels is announced once, and is announced again if another message has come in between.
    """
    latest = None

    def report(message: str) -> None:
        nonlocal latest
        if message != latest:
            latest = message
            progress(message)

    _compile_listeners.append(report)
    try:
        yield report
    finally:
        _compile_listeners.remove(report)


class _KernelCache(NullCache):  # type: ignore[misc]
    """Replaces numba's own cache, which trusts a damaged file and whose index racing processes mix up."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba compiles the kernel if this returns None."""
        if entry := read_entry(self._path(signature, context.codegen())):
            return CompileResult._rebuild(context, *pickle.loads(entry))
        for listener in _compile_listeners.copy():
            listener(COMPILING)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if source_has_changed():
            return
        path = self._path(signature, result.codegen)
        write_entry(path, [serialize.dumps(result._reduce())])
        prune(path.parent, KERNELS_KEPT, _UNUSED_KERNEL_SECONDS)

    def _path(self, signature: Any, codegen: Any) -> Path:
        compiler = sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple()
        key = key_of(code_key(self._function, sigutils.normalize_signature(signature)), compiler)
        return cache_root() / "kernels" / f"{self._function.__name__}-{key}"


def _name_closure(function: Callable[..., Any]) -> None:
    """Give a closure a name that depends on what it has captured.

    numba makes a symbol from the name, the argument types and a counter that restarts in every process. Two
    closures that were cached by different processes could share one, and the second would run as the first.
    """
    name = function.__code__.co_qualname
    if "<locals>" in name:
        function.__qualname__ = f"{name}_{code_key(function)}"


def compiled(function: Function) -> Function:
    """A kernel that Python calls."""
    _name_closure(function)
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def helper(function: Function, *, forceinline: bool = False) -> Function:
    """A function that only other kernels call, and that is cached as part of them."""
    _name_closure(function)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": forceinline, **_OPTIONS}
    dispatcher = numba.njit(**options)(function)
    # Left alone, numba compiles it again for every constant that it is called with.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, named: template(
        tuple(map(numba.types.unliteral, args)), named
    )
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """A helper that is always inlined, so that the vectors it takes stay in registers."""
    return helper(function, forceinline=True)


def view(function: Function) -> Function:
    """A helper that returns a view of an array. Without the allocator, numba must inline it to allow that."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def callback(function: Callable[..., None], signature: Any) -> Any:
    """Compile `function` at once, as a C function whose `address` other kernels can call."""
    _name_closure(function)
    kernel: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(_OPTIONS))
    kernel._cache = _KernelCache(function)
    kernel.compile()
    return kernel


def precompile(kernel: Any, *examples: Any) -> None:
    """Compile a kernel for arguments like these, so that no request has to wait for it."""
    kernel.compile(tuple(map(numba.typeof, examples)))


def bind(kernel: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """A call of a kernel with these very arguments, compiled now.

    It spares numba from finding their types at every call, which takes microseconds for a tuple of arrays.
    """
    entry_point = cast(Any, kernel).compile(tuple(map(numba.typeof, arguments)))
    return functools.partial(entry_point, *arguments)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM IR: given its argument types, it returns a signature and an emitter."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))
