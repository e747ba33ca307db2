"""A GGUF model's tensors by name, from all of its files."""

import re
from collections.abc import Sequence
from pathlib import Path

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.header import Entry, Header
from ringmill.actors.model.gguf.pieces import Splitter, integer
from ringmill.actors.model.quantized import AnyTensor, QuantizedTensor

# The largest real models have about 70,000, once each expert has its own.
_MOST_TENSORS = 1 << 18
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I | re.S)


def split_paths(path: Path) -> list[Path]:
    """All the files of the model that this is one of, in order. Their names say how many there are."""
    if not (found := _SPLIT_NAME.fullmatch(path.name)) or int(found[3]) == 0:
        return [path]
    stem, _, count, extension = found.groups()
    return [path.with_name(f"{stem}-{part:05}-of-{count}{extension}") for part in range(1, int(count) + 1)]


def gguf_tensors(headers: Sequence[Header], place: str) -> dict[str, AnyTensor]:
    """From the headers of all of a model's files, in any order. Only the first file has the settings."""
    metadata = next((header.metadata for header in headers if "general.architecture" in header.metadata), {})
    _check_split(headers, place)
    splitter = Splitter(metadata, {name for header in headers for name in header.entries})
    tensors: dict[str, AnyTensor] = {}
    for header in headers:
        for whole_name, (whole, block_type) in header.entries.items():
            for name, stored in splitter.pieces(whole_name, whole):
                if name in tensors or len(tensors) == _MOST_TENSORS:
                    raise StartupError(
                        f"{place} is damaged: it has {name!r:.100} twice, or too many tensors."
                    )
                tensors[name] = _tensor(name, Entry(stored, block_type))
    return tensors


def _check_split(headers: Sequence[Header], place: str) -> None:
    tensor_count = sum(len(header.entries) for header in headers)
    for header in headers:
        files = integer(header.metadata, "split.count") or 1
        if files != len(headers):
            raise StartupError(
                f"{place} is one of {files:,} files of a model, and {len(headers)} of them can be found. "
                "Keep them in one folder, with names that end as in -00001-of-00003.gguf."
            )
        if integer(header.metadata, "split.tensors.count") not in (0, tensor_count):
            raise StartupError(
                f"The files that go with {place} are not all from one model. Fetch them again."
            )


def _tensor(name: str, entry: Entry) -> AnyTensor:
    stored, block_type = entry
    if block_type is None:
        return stored
    if len(stored.shape) != 2:
        return stored._replace(dtype=block_type.name)  # No model takes it, so it will be refused by name.
    rows, row_bytes = stored.shape
    return QuantizedTensor(
        name,
        block_type.name,
        (rows, row_bytes // block_type.record.itemsize * block_type.weights),
        block_type.layout,
        (stored,),
        lambda start, stop: block_type.decode(stored.read_rows(start, stop)),
    )
