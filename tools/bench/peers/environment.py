"""The peers' own virtual environment, which keeps their pins away from ours."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ringmill.actors.errors import RingmillError
from ringmill.loading import machine
from ringmill.shm.cache import cache_root

# Each peer's package, as it is imported.
PEERS = {
    "transformers": "transformers",
    "ctranslate2": "ctranslate2",
    "openvino": "openvino_genai",
    "llama.cpp": "llama_cpp",
}
EMBEDDING_PEERS = {
    "sentence-transformers": "sentence_transformers",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino_genai",
}
# Those that can be raced on each kind of weights. For int4, llama.cpp runs its own Q4_K_M.
PEERS_BY_PRECISION = {
    "16-bit": tuple(PEERS),
    "int8": ("ctranslate2", "openvino", "llama.cpp"),
    "int4": ("llama.cpp",),
    "gguf": ("llama.cpp",),
}
# CI is what turns OpenVINO's telemetry off.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "CI": "true",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_EXPORTER_NEEDS = ["transformers<5.6", "huggingface-hub<1.22", "optimum~=2.3.0", "nncf", "requests"]


def home() -> Path:
    return Path(os.environ.get("RINGMILL_PEERS_DIR") or cache_root() / "peers")


def variables() -> dict[str, str]:
    own = {"PYTHONPATH": str(Path(__file__).parent.parent), "PEER_THREADS": str(machine.usable_cores())}
    return os.environ | _NO_TELEMETRY | own


def python_with(peer: str) -> str | None:
    """An interpreter that has the peer: ours if it does, and else the environment's."""
    package = (PEERS | EMBEDDING_PEERS)[peer]
    if find_spec(package):
        return sys.executable
    return str(home() / "bin" / "python") if any(home().glob(f"lib/*/site-packages/{package}")) else None


def set_up() -> None:
    venv.create(home(), with_pip=True, symlinks=True)
    torch = f"torch=={version('torch').partition('+')[0]}"
    for packages in (
        [torch, *_EXPORTER_NEEDS, "openvino-genai", "ctranslate2", "gguf", "accelerate"],
        ["sentence-transformers", "onnx", "onnxruntime", *_EXPORTER_NEEDS],
        ["--no-deps", "optimum-intel"],  # Its own list brings torchvision, and minutes of backtracking.
        ["llama-cpp-python"],  # It is compiled here, for this CPU.
    ):
        command = [str(home() / "bin" / "python"), "-m", "pip", "install", *packages]
        if subprocess.run(command, env=os.environ | _NO_TELEMETRY).returncode:
            raise RingmillError(f"pip could not install {packages[-1]}. The peers before it can be measured.")
    print(f"The peers are in {home()}. Run `ringmill bench compare`.")
