"""Chooses one model among the GGUF files of a folder or a repository, which has one for each quantization."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ringmill.actors.errors import StartupError

USUAL_QUANTIZATION = "Q4_K_M"

_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.I)
# Vision projectors, drafters and importance matrices are GGUF files too, and macOS puts a ._ file beside each
# that it copies. A model that was made with an importance matrix may say so, but names a quantization too.
_NOT_A_MODEL = re.compile(r"mmproj|^(mtp|eagle3|draft)-|^(?!.*q\d).*imatrix|^\._", re.I)
_MOST_LISTED = 30


def models_among(names: Iterable[str]) -> list[str]:
    """The files that are a GGUF model, or the first part of one. The shortest name comes first."""
    models = [
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not _LATER_PART.search(name)
        and not _NOT_A_MODEL.search(PurePosixPath(name).name)
    ]
    return sorted(models, key=lambda name: (len(name), name))


def with_quantization(models: list[str], quantization: str) -> str | None:
    """The first that has this in its name as a whole: Q4_K is not Q4_K_M, and F16 is not BF16."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(quantization)}([-./]|$)", re.I)
    return next(filter(pattern.search, models), None)


def choose(models: list[str], quantization: str | None, place: str) -> str:
    if quantization is None and len(models) == 1:
        return models[0]
    wanted = quantization or USUAL_QUANTIZATION
    if chosen := with_quantization(models, wanted):
        return chosen
    if not models:
        raise StartupError(f"{place} has no GGUF model. For its safetensors, leave out :{wanted}.")
    raise StartupError(
        f"{place} has no {wanted}. It has {', '.join(models[:_MOST_LISTED])}. "
        f"Name the quantization after a colon, as in {place}:Q8_0."
    )
