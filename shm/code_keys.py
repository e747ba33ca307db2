"""Cache keys for whatever our code makes, such as machine code and packed weights.

A key must change whenever the code behind it does. Following imports would miss some, so a module's key
covers every source file that the module is allowed to import, whether it does or not.
"""

import functools
import io
import os
import pickle
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

from ringmill.shm.cache import key_of

# A package imports only from itself and from lower layers. A module belongs to the closest package above it.
LAYERS = {
    "ringmill.shm": 0,
    "ringmill.actors": 1,
    "ringmill.actors.detokenizer": 2,
    "ringmill.actors.executor": 2,
    "ringmill.actors.scheduler": 2,
    "ringmill": 3,
    "ringmill.web": 4,
    "ringmill.tools": 5,
}


def package_of(module: str) -> str:
    """The package in LAYERS that holds a module, or "" if the module is not ours."""
    while module and module not in LAYERS:
        module = module.rpartition(".")[0]
    return module


def covered_packages(module: str) -> list[str]:
    """The packages whose source is in a module's key. A module that is not ours may import any of them."""
    own = package_of(module)
    if not own:
        return list(LAYERS)
    return [package for package, layer in LAYERS.items() if package == own or layer < LAYERS[own]]


def source_files() -> dict[str, str]:
    """The path of each of our modules. In a checkout, some packages lie outside their parent's folder."""
    files = {}
    for package in ("ringmill", "ringmill.shm", "ringmill.actors", "ringmill.web", "ringmill.tools"):
        spec: Any = find_spec(package)
        root = os.path.dirname(spec.origin)
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            parent = package + folder.removeprefix(root).replace(os.sep, ".")
            for name in names:
                module, extension = os.path.splitext(name)
                if extension == ".py" and module.isidentifier():
                    files[f"{parent}.{module}"] = os.path.join(folder, name)
    return files


def _hash_packages() -> dict[str, str]:
    digests = defaultdict(list)
    for module, path in sorted(source_files().items()):
        with open(path, "rb", buffering=0) as file:
            digests[package_of(module)].append((module, xxhash.xxh3_128_digest(file.read())))
    return {package: key_of(digests[package]) for package in LAYERS}


# They are read at import, because a process goes on running the code it has loaded whatever happens on disk.
_PACKAGE_KEYS = _hash_packages()


def source_has_changed() -> bool:
    """Whether the files were edited or upgraded under this process, whose keys may then not fit its code."""
    try:
        return _hash_packages() != _PACKAGE_KEYS
    except OSError:
        return True


@functools.cache
def source_key(module: str) -> str:
    """A module's key, which changes with its source or with that of anything of ours it could import."""
    keys = [_PACKAGE_KEYS[package] for package in covered_packages(module)]
    if not package_of(module) and (path := getattr(sys.modules.get(module), "__file__", None)):
        keys.append(key_of(Path(path).read_bytes()))
    return key_of(module, keys)


class _CodePickler(pickle.Pickler):
    """Pickles code by what it depends on, where pickle would give only its name. Nothing loads the result."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Without the memo, equal values give equal bytes whether or not they are the same object.
        self.fast = True
        self._functions: list[FunctionType] = []

    def persistent_id(self, value: Any) -> Any:
        """What is pickled in place of `value`, or None to pickle it as usual."""
        match value:
            case str() | int() | tuple():  # Nearly every value is one of these, so they come first.
                return None
            case FunctionType():
                if value in self._functions:  # A closure may capture itself.
                    return self._functions.index(value)
                self._functions.append(value)
                captured = value.__closure__, value.__defaults__, value.__kwdefaults__
                return source_key(value.__globals__["__name__"]), value.__code__, captured
            case CodeType():
                return value.co_qualname, value.co_firstlineno, value.co_code, value.co_consts, value.co_names
            case CellType():
                try:
                    return [value.cell_contents]
                except ValueError:  # The variable has not been assigned yet.
                    return []
            case ModuleType():
                return [source_key(value.__name__)]
            case type():
                fields = getattr(value, "_fields", None)
                return source_key(value.__module__), value.__qualname__, fields
            case Dispatcher():
                return [value.py_func, value.targetoptions]
            case _Intrinsic():
                return [value._defn]
            case types.Type():
                return value.name, value.key
        return None


def code_key(*values: object) -> str:
    """A key for functions and numba types, with the source and the captured values of all that they hold."""
    file = io.BytesIO()
    _CodePickler(file).dump(values)
    return xxhash.xxh3_128_hexdigest(file.getvalue())
