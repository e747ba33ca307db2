"""The shape of the package: what may import what, and the names that users are promised."""

import ast
import importlib
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"api": "", "actors": "actors", "shm": "shm", "tools": "tools", "web": "web"}

# A module may import from its own layer and from those after it.
LAYERS = [
    {"tools"},
    {"web"},
    {"", "aio", "blocking", "bulk", "engine", "flags", "portal", "ray", "startup", "trl", "vllm"},
    {"front"},
    {"chat", "inputs"},
    {"loading"},
    # These are in api/ because users import them, but they are plain data that every layer above needs.
    {"options", "outputs", "params", "vllm_options"},
    {"actors"},
    {"shm"},
]
ACTORS = ("scheduler", "executor", "detokenizer")

# Those of the modules that import Ray are in tests/api/test_ray.py.
RELEASED = {
    "": "LLM Engine EngineError EngineOptions LogitsProcessor Logprobs Output OverloadedError ProcessorBatch"
    " RequestError Result RingmillError SamplingParams StartupError Stream aio open_engine __version__",
    "aio": "Engine Stream open_engine",
    "blocking": "LLM",
    "engine": "Engine Stream",
    "options": "EngineOptions format_size parse_size",
    "outputs": "FinishReason Logprobs Output Result",
    "params": "LOGPROBS_MODES SamplingParams are_all check_text",
    "startup": "open_engine open_shared_memory",
    "actors.errors": "EngineError OverloadedError RequestError RingmillError StartupError",
    "actors.plugins": "ENTRY_POINT_GROUP LogitsProcessor ProcessorBatch load_processor resolve_processors",
}


def module_name(path):
    """Without the leading `ringmill.`"""
    folder, *rest = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in (FOLDERS[folder], *rest) if part not in ("", "__init__"))


SOURCES = {module_name(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}


def nodes_of(module):
    return ast.walk(ast.parse(SOURCES[module].read_text()))


def package_of(module):
    return f"ringmill.{module_name(SOURCES[module].with_name('__init__.py'))}".rstrip(".")


def imports_of(module):
    """The modules of ours that it imports anywhere, inside functions too."""
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package_of(module))
            names = [f"{origin}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, _, inner = name.partition(".")
            if package == "ringmill":
                yield inner if inner in SOURCES else inner.rpartition(".")[0]


IMPORTS = [(module, imported) for module in SOURCES for imported in imports_of(module)]


def layer_of(module):
    top = module.partition(".")[0]
    (number,) = (number for number, layer in enumerate(LAYERS) if top in layer)
    return number


def is_in(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def test_imports_run_one_way():
    assert ("front.actor", "shm.compiled") in IMPORTS
    assert ("tools.bench.peers.with_openvino", "tools.bench.peers.worker") in IMPORTS, "a relative import"
    assert [pair for pair in IMPORTS if layer_of(pair[0]) > layer_of(pair[1])] == []


@pytest.mark.parametrize("actor", ACTORS)
def test_only_an_actors_own_process_imports_it(actor):
    importers = {module for module, imported in IMPORTS if is_in(imported, f"actors.{actor}")}
    outsiders = {module for module in importers if not is_in(module, f"actors.{actor}", "tools")}
    assert outsiders == {"actors.__main__"}


def test_the_server_and_the_tools_reach_the_front_only_through_engine():
    outer = [module for module in SOURCES if is_in(module, "web", "tools")]
    assert "web.app" in outer
    assert [pair for pair in IMPORTS if pair[0] in outer and is_in(pair[1], "front")] == []
    for module in outer:
        assert not any(getattr(node, "attr", None) == "front" for node in nodes_of(module)), module


def test_only_the_inspector_asks_for_a_rows_role():
    users = {
        module for module in SOURCES if any(getattr(node, "id", None) == "Role" for node in nodes_of(module))
    }
    assert users == {"shm.traits", "shm.snapshot"}


def test_every_class_says_what_it_is_for():
    classes = [
        (module, node) for module in SOURCES for node in nodes_of(module) if isinstance(node, ast.ClassDef)
    ]
    assert len(classes) > 100
    assert [f"{module}.{node.name}" for module, node in classes if not ast.get_docstring(node)] == []


def test_every_package_goes_into_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = [module for module, path in SOURCES.items() if path.name == "__init__.py"]
    assert sorted(listed) == sorted(f"ringmill.{package}".rstrip(".") for package in packages)


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_import_from_where_they_were(module):
    imported = importlib.import_module(f"ringmill.{module}".rstrip("."))
    assert [name for name in RELEASED[module].split() if not hasattr(imported, name)] == []
