"""A model's tensors by name, from safetensors or GGUF files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from ringmill.actors.errors import StartupError
from ringmill.actors.model.compressed import CompressedMatrix
from ringmill.actors.model.config import Compression
from ringmill.actors.model.gguf.header import is_gguf, read_gguf_header
from ringmill.actors.model.gguf.tensors import gguf_tensors, split_paths
from ringmill.actors.model.quantized import AnyTensor, QuantizedTensor
from ringmill.actors.model.safetensors import read_header, read_open_header, shard_names
from ringmill.actors.model.stored import STORAGE, StoredTensor, changed_while_read
from ringmill.actors.model.weight_files import WeightFile, digest_of


class Checkpoint:
    """A model's stored tensors by name. It records which of them the model has asked for."""

    def __init__(self, place: str, tensors: Mapping[str, AnyTensor], *, updated: bool = False) -> None:
        """`place` names the checkpoint in messages. `updated` weights come from a trainer at run time."""
        self.place = place
        self.tensors = tensors
        self.updated = updated
        self.used: dict[str, AnyTensor] = {}  # what `find` has been asked for
        self.paths = sorted({tensor.path for tensor in tensors.values()})  # of its files
        self._open_files: Sequence[WeightFile] = ()

    @classmethod
    def open(cls, path: Path) -> Self:
        """From a folder of safetensors, or a GGUF file. Reading the headers checks that none is truncated."""
        if not path.is_dir():
            paths = split_paths(path)
            checkpoint = cls(str(path), gguf_tensors(list(map(read_gguf_header, paths)), str(path)))
            checkpoint.paths = paths  # The first of a split may hold no tensor.
            return checkpoint
        tensors: dict[str, StoredTensor] = {}
        for name in shard_names(path):
            tensors.update(read_header(path / name))
        return cls(str(path), tensors)

    @classmethod
    def from_open_files(cls, place: str, files: Sequence[WeightFile]) -> Self:
        """The weights that these files had when they were opened, whatever is at their paths now."""
        tensors: dict[str, AnyTensor] = {}
        checkpoint = cls(place, tensors)
        checkpoint._open_files = files
        checkpoint.check_unchanged()
        if any(is_gguf(file.descriptor) for file in files):
            headers = [read_gguf_header(Path(file.path), file.descriptor) for file in files]
            tensors.update(gguf_tensors(headers, place))
        else:
            for file in files:
                tensors.update(read_open_header(Path(file.path), file.descriptor))
        return checkpoint

    def check_unchanged(self) -> None:
        """Call it after reading tensors from open files, to be sure that nothing wrote to them meanwhile."""
        for file in self._open_files:
            if not file.is_unchanged():
                raise changed_while_read(file.path)

    def digests(self) -> list[str]:
        """A hash of each of its files."""
        if self._open_files:
            return [file.digest for file in self._open_files]
        digests = []
        for path in self.paths:
            with path.open("rb") as file:
                digests.append(digest_of(path, file.fileno()))
        return digests

    def find(self, name: str, *shape: int) -> AnyTensor:
        """The tensor of that name, which must have that shape, and be quantized or have a float type."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise StartupError(f"The checkpoint in {self.place} has no tensor {name}, which the model needs.")
        if tensor.shape != shape:
            raise StartupError(
                f"{name} in {self.place} has the shape {list(tensor.shape)}, "
                f"but the model's config implies {list(shape)}."
            )
        if tensor.dtype not in STORAGE and not isinstance(tensor, QuantizedTensor):
            raise StartupError(
                f"{name} in {self.place} is {tensor.dtype}. Use a BF16, F16 or F32 checkpoint."
            )
        self.used[name] = tensor
        return tensor

    def find_matrix(self, name: str, shape: tuple[int, int], compression: Compression | None) -> AnyTensor:
        """`name` is without `.weight`. With a compression, the matrix may be made of several tensors."""
        if compression and (matrix := CompressedMatrix(self.tensors, name, shape, compression).assemble()):
            self.used[matrix.name] = matrix
            return matrix
        return self.find(f"{name}.weight", *shape)


class BlankCheckpoint(Checkpoint):
    """It claims to have every tensor, as zeros, so as to learn their names and shapes from a model."""

    def __init__(self, dtype: str) -> None:
        super().__init__("", {})
        self._dtype = dtype

    def find(self, name: str, *shape: int) -> AnyTensor:
        self.used[name] = StoredTensor(Path("/dev/zero"), 0, self._dtype, shape)
        return self.used[name]
