"""How every kernel is compiled, and where the machine code is kept.

Kernels run without numba's allocator and without the interpreter lock: they work in arrays that their
caller owns, and one that tried to allocate would not compile.
"""

import fcntl
import functools
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic as numba_intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def cache_root() -> Path:
    if chosen := os.environ.get("RINGMILL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ringmill"


def compiled(function: Function) -> Function:
    """A kernel that Python calls."""
    with _cache_for(function) as cache:
        return cast(Function, numba.njit(nogil=True, cache=cache, **_OPTIONS)(function))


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
    with _cache_for(function) as cache:
        return numba.cfunc(signature, cache=cache, **_OPTIONS)(function)


def precompile(kernel: Any, *examples: Any) -> None:
    """Compile a kernel for arguments like these, so that no request has to wait for it."""
    kernel.compile(tuple(map(numba.typeof, examples)))


@contextmanager
def cache_lock() -> Iterator[None]:
    """Hold while compiling a kernel that has several signatures, which racing processes would mix up."""
    with ExitStack() as stack:
        with suppress(OSError):  # without a cache there is nothing to race for
            fcntl.flock(stack.enter_context(open(cache_root() / "kernels" / "lock", "w")), fcntl.LOCK_EX)
        yield


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM IR: given its argument types, it returns a signature and an emitter."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))


@contextmanager
def _cache_for(function: Callable[..., Any]) -> Iterator[bool]:
    """Point numba at our cache while it decorates `function`, leaving a host program's setting alone."""
    folder = _cache_folder(function.__module__)
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder or "")
    try:
        yield folder is not None
    finally:
        numba.config.CACHE_DIR = previous


@functools.cache
def _cache_folder(module: str) -> Path | None:
    # numba notices a change in a kernel's own file only, so the key covers all that the file imports.
    digest = hashlib.sha256(numba.__version__.encode())
    pending, seen = [module], set()
    while pending:
        if (name := pending.pop()) not in seen and name in sys.modules:
            seen.add(name)
            source = Path(inspect.getfile(sys.modules[name])).read_bytes()
            digest.update(source)
            pending += [found.decode() for found in re.findall(rb"^from (ringmill\.\S+)", source, re.M)]
    folder = cache_root() / "kernels" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
