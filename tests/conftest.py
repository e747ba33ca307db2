import functools
import os
import signal
from importlib.util import find_spec

import pytest
import tokenizers
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Triton reads this when it is first imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
# TRL reports its use through the hub's client, which reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Ray reads these when it is first imported. Without them it reports usage, and listens beyond loopback.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ringmill
from ringmill.actors.config import MemoryProfile
from ringmill.loading import devices
from support import checkpoints, interpreter, plugins, poolers
from support.live import Server, open_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever source a worker has imported so far, which undoes the seed.
# It has no setting against that.
providers._get_local_constants = providers.Constants
# A shell starts background jobs with Ctrl-C ignored, which every child would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
if find_spec("triton"):
    from ringmill.actors.executor.backends.gpu.cuda import Graphs
    from support import graphs

    interpreter.spare_needless_work()
    if not torch.cuda.is_available():
        Graphs.add = staticmethod(graphs.capture)
if torch.cuda.is_available():
    # A profile takes a process of its own, which for these small models would be most of each test's time.
    # Servers and `ringmill check` still make real ones.
    devices.profile_gpu_memory = lambda config: MemoryProfile(found=True, total=4 << 30, free=4 << 30)


def pytest_collection_modifyitems(items):
    """Mark as slow the tests that use a server or Triton, and the latter as gpu. Others mark themselves."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "server" in item.fixturenames or parameters.get("backend") == "triton":
            item.add_marker(pytest.mark.slow)
        if parameters.get("backend") == "triton":
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def only_slow_tests_start_servers(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(Server, "__init__", lambda *_: pytest.fail("Mark it slow: it starts a server."))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def build(variant):
        return checkpoints.save_checkpoint(tmp_path_factory.mktemp(variant), variant)

    return build


@pytest.fixture(scope="session")
def pooler(tmp_path_factory):
    @functools.cache
    def build(variant):
        return poolers.save_pooler(tmp_path_factory.mktemp(variant), variant)

    return build


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="session")
def tokenizer(tiny):
    return tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))


@pytest.fixture(scope="session")
def llm(tiny):
    with ringmill.LLM(tiny, device="cpu", logits_processors=plugins.ALL, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(tiny):
    with open_server(tiny, "--max_num_seqs", 64, "--logits-processors", *plugins.NAMES) as server:
        yield server
