"""A cached kernel is never stale. Most of these edit a copy of the package, and run it in new processes."""

import ast
import os
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from ringmill.shm.code_keys import covered_packages, package_of, source_files

pytestmark = pytest.mark.slow

EXECUTOR = "ringmill.actors.executor"
# A factory like make_linear, whose module does not import the helper that its kernel calls.
FACTORY = """
from ringmill.shm.compiled import compiled

def make_kernel(inner):
    @compiled
    def kernel():
        return inner()
    return kernel
"""
HELPER = """
from ringmill.shm.compiled import helper

@helper
def answer():
    return 1
"""
# LLVM does not inline a recursive helper, so this one keeps a symbol that the linker has to look up.
CONSTANTS = """
from ringmill.shm.compiled import compiled, helper

def kernel_for(number):
    @helper
    def inner(depth):
        if depth < 2:
            return number
        return max(inner(depth - 1), inner(depth - 2))
    return compiled(lambda depth: inner(depth))
"""


class Installation:
    """A copy of the package, laid out as pip installs it, with a cache of its own."""

    def __init__(self, folder):
        self.folder = folder
        for module, source in source_files().items():
            self.write(module, Path(source).read_text())

    def path(self, module):
        return self.folder / f"{module.replace('.', '/')}.py"

    def write(self, module, source):
        self.path(module).parent.mkdir(parents=True, exist_ok=True)
        self.path(module).write_text(source)

    def edit(self, module, old, new):
        source = self.path(module).read_text()
        assert old in source
        self.write(module, source.replace(old, new))

    def run(self, script):
        """What it prints. No bytecode is kept, since Python can miss a quick edit of the same size."""
        check = "import os, ringmill; assert ringmill.__file__.startswith(os.getcwd())\n"
        environment = os.environ | {"RINGMILL_CACHE_DIR": str(self.folder / "cache")}
        command = [sys.executable, "-B", "-c", check + script]
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def entries(self, kind="kernels"):
        """Each with its inode, which changes if it is written again."""
        return {path.name: path.stat().st_ino for path in (self.folder / "cache" / kind).iterdir()}


@pytest.fixture
def copy(tmp_path):
    return Installation(tmp_path)


def test_kernels_follow_a_source_file_however_they_reach_it(copy):
    imports = {
        "from_package": f"from {EXECUTOR} import changing as found",
        "plain": f"import {EXECUTOR}.changing as found",
        "relative": "from . import changing as found",
        "computed": "import importlib; found = importlib.import_module(__package__ + '.changing')",
    }
    kernel = "\nfrom ringmill.shm.compiled import compiled\nkernel = compiled(lambda: found.answer())"
    for name, line in imports.items():
        copy.write(f"{EXECUTOR}.{name}", line + kernel)
    copy.write(f"{EXECUTOR}.changing", HELPER)
    copy.write("ringmill.shm.factory", FACTORY)
    copy.write(
        f"{EXECUTOR}.closure",
        "from ringmill.shm.factory import make_kernel\n"
        "from ringmill.shm.compiled import helper\n"
        "from .changing import answer\n"
        "kernel = make_kernel(helper(lambda: answer()))",
    )
    modules = ", ".join([*imports, "closure"])
    script = f"from {EXECUTOR} import {modules}; print([module.kernel() for module in ({modules})])"

    assert copy.run(script) == "[1, 1, 1, 1, 1]"
    assert len(copy.entries()) == 5
    copy.edit(f"{EXECUTOR}.changing", "return 1", "return 2")
    assert copy.run(script) == "[2, 2, 2, 2, 2]"


def test_closures_cached_by_different_processes_stay_apart(copy):
    copy.write("ringmill.shm.constants", CONSTANTS)

    def results(*numbers):
        script = "from ringmill.shm.constants import kernel_for\n"
        return copy.run(script + f"print([kernel(5) for kernel in [*map(kernel_for, {numbers})]])")

    assert results(1) == "[1]"
    assert results(2) == "[2]"
    entries = copy.entries()
    assert results(1, 2) == "[1, 2]"
    assert copy.entries() == entries


def test_a_kernel_follows_the_fields_of_a_tuple_from_a_higher_layer(copy):
    copy.write("ringmill.shm.reader", "from .compiled import compiled\nread = compiled(lambda pair: pair.a)")
    copy.write("ringmill.tools.pairs", "import collections\nPair = collections.namedtuple('Pair', 'a b')")
    script = "from ringmill.shm.reader import read; from ringmill.tools.pairs import Pair\n"
    script += "print(read(Pair(a=1, b=2)))"
    assert copy.run(script) == "1"
    copy.edit("ringmill.tools.pairs", "a b", "b a")
    assert copy.run(script) == "1"
    assert len(copy.entries()) == 2


def test_an_edit_that_the_executor_cannot_import_keeps_its_kernels(copy):
    copy.write(f"{EXECUTOR}.one", "from ringmill.shm.compiled import compiled\nkernel = compiled(lambda: 1)")
    script = f"from {EXECUTOR}.one import kernel; kernel()"
    copy.run(script)
    entries = copy.entries()
    for module in ("web.app", "tools.cli", "engine", "actors.scheduler.policy"):
        copy.edit(f"ringmill.{module}", "import ", "import  ")
    copy.run(script)
    assert copy.entries() == entries


def test_a_process_that_was_upgraded_under_does_not_cache_its_old_code(copy):
    module = f"{EXECUTOR}.one"
    copy.write(module, "from ringmill.shm.compiled import compiled\nN = 1\nkernel = compiled(lambda: N)")
    # The file changes after the keys were read and before it is imported. Then the change is taken back.
    upgraded_midway = (
        "import pathlib, ringmill.shm.compiled\n"
        f"path = pathlib.Path({str(copy.path(module))!r})\n"
        "path.write_text(path.read_text().replace('N = 1', 'N = 2'))\n"
    )
    script = f"from {module} import kernel; print(kernel())"
    assert copy.run(upgraded_midway + script) == "2"
    copy.edit(module, "N = 2", "N = 1")
    assert copy.run(script) == "1"


def test_packed_weights_follow_a_module_that_is_imported_from_its_package(copy, tiny):
    script = f"""
import pathlib, types
from {EXECUTOR}.backends.cpu.backend import Checkpoint, CpuStorage
config = types.SimpleNamespace(model=None, dtype="auto", quantization=None)
CpuStorage(config, Checkpoint.open(pathlib.Path({str(tiny)!r}))).packed.save()
"""
    copy.run(script)
    copy.run(script)
    assert len(copy.entries("weights")) == 1
    copy.edit(f"{EXECUTOR}.backends.cpu.int8", "32767", "32766")
    copy.run(script)
    assert len(copy.entries("weights")) == 2


def imports_of(module, path):
    """The dotted names that a file imports, in functions too."""
    for node in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def test_no_module_imports_source_that_its_key_leaves_out():
    files = source_files()
    assert {"ringmill.engine", "ringmill.shm.ring", "ringmill.web.app", f"{EXECUTOR}.batch"} <= files.keys()
    del files["ringmill.actors.__main__"]  # It starts any of the actors, and nothing imports it.
    uncovered = [
        (module, imported)
        for module, path in files.items()
        for imported in imports_of(module, path)
        if package_of(imported) not in ("", *covered_packages(module))
    ]
    assert uncovered == []
