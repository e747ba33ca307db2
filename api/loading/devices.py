"""Whether there is a GPU, and how much of it is left for KV blocks. The front never imports torch to ask."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from ringmill.actors.config import EngineConfig, MemoryProfile
from ringmill.actors.errors import StartupError
from ringmill.actors.supervisor import actor_environment

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def may_have_a_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(name).exists() for name in _DRIVER_FILES)


def profile_gpu_memory(config: EngineConfig) -> MemoryProfile:
    """Load the model and run its largest step in a short-lived process, and see what memory is left."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ringmill.actors.executor.memory_profile"],
        input=msgspec.json.encode(config),
        capture_output=True,
        env=actor_environment(),
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace")[-4000:]
        raise StartupError(
            f"A trial run on the GPU failed. --backend torch or --device cpu may work.\n{said}"
        )
    profile = msgspec.json.decode(done.stdout.splitlines()[-1], type=MemoryProfile)
    if profile.refusal:
        raise StartupError(profile.refusal)
    return profile
