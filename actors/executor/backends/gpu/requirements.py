"""What a GPU and its machine must have, which is checked before any weights are loaded."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError


def check_bfloat16(config: EngineConfig) -> None:
    if config.dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        cure = "Use --dtype float16."
        if config.model.overflows_float16:
            cure = "This model overflows in float16, so use --dtype float32."
        raise StartupError(f"The {torch.cuda.get_device_name()} has no bfloat16. {cure}")


def check_c_compiler() -> None:
    """Triton builds a small Python extension to launch its kernels. It looks in these same places."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise StartupError(
            f"Triton needs a C compiler at run time, and there is no {' or '.join(compilers)}. "
            "Install gcc, name a compiler in CC, or use --backend torch."
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        raise StartupError(
            f"Triton needs Python's C headers at run time, and there is no {header}. "
            "Install them (python3-dev on Debian and Ubuntu), or use --backend torch."
        )
