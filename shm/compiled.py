"""How every kernel is compiled, and where the machine code is kept.

Kernels run without numba's allocator and without the interpreter lock: they work in arrays that their
caller owns, and one that tried to allocate would not compile.
"""

import functools
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.extending import intrinsic as numba_intrinsic

from ringmill.shm.cache import cache_root, key_of, read_entry, write_entry

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy"}


class _KernelCache(NullCache):  # type: ignore[misc]
    """In place of numba's own, which trusts a damaged file and whose index racing processes mix up."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        entry = read_entry(self._path(signature, context.codegen()))
        return entry and CompileResult._rebuild(context, *pickle.loads(entry))

    def save_overload(self, signature: Any, result: Any) -> None:
        write_entry(self._path(signature, result.codegen), [serialize.dumps(result._reduce())])

    def _path(self, signature: Any, codegen: Any) -> Path:
        tools = sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple()
        key = key_of(source_key(self._function.__module__), tools, str(signature))
        return cache_root() / "kernels" / f"{self._function.__name__}-{key}"


def compiled(function: Function) -> Function:
    """A kernel that Python calls."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def helper(function: Function, *, forceinline: bool = False) -> Function:
    """A function that only other kernels call, and that is cached as part of them."""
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
    """A helper that returns a view of an array, which without the allocator only pasted-in code may do."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def callback(function: Callable[..., None], signature: Any) -> Any:
    """Compile `function` now, as a C function whose `address` other kernels can call."""
    kernel: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(_OPTIONS))
    kernel._cache = _KernelCache(function)
    kernel.compile()
    return kernel


def precompile(kernel: Any, *examples: Any) -> None:
    """Compile a kernel for arguments like these, so that no request has to wait for it."""
    kernel.compile(tuple(map(numba.typeof, examples)))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM IR: given its argument types, it returns a signature and an emitter."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))


@functools.cache
def source_key(module: str) -> str:
    """It changes with the module, or with anything of ours that the module imports."""
    source = Path(inspect.getfile(sys.modules[module])).read_bytes()
    imported = re.findall(r"^from (ringmill\.\S+)", source.decode(), re.M)
    return key_of(source, [source_key(name) for name in imported])
