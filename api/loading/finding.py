"""Finds a model's files, on the disk or on the Hugging Face hub."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.tensors import split_paths
from ringmill.actors.model.pooler import MODULES_FILE
from ringmill.actors.model.safetensors import INDEX_FILE, SINGLE_FILE, chosen_weights, shard_names
from ringmill.loading.adapters.folders import ADAPTER_FILE, ADAPTER_WEIGHTS, refuse_a_lone_adapter
from ringmill.loading.chat_templates import TEMPLATE_FILES
from ringmill.loading.config import read_model_config
from ringmill.loading.families.family import POOLED_HEADS, head_of
from ringmill.loading.files import read_json
from ringmill.loading.gguf.choice import USUAL_QUANTIZATION, choose, models_among, with_quantization
from ringmill.loading.overrides import Overrides
from ringmill.loading.pooling.saved import SAVED_FILES, module_configs
from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry

Progress = Callable[[str], None]

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
]
_SMALL_FILES = ["config.json", "generation_config.json", ADAPTER_FILE, *_TOKENIZER_FILES, *SAVED_FILES]
_DOWNLOADS_KEPT = 1000


class _Repository(NamedTuple):
    """A model on the hub, and the options that bear on fetching it."""

    name: str
    revision: str | None
    cache: str | None  # --download-dir
    overrides: Overrides


def find_model(
    model: str,
    revision: str | None,
    progress: Progress,
    cache: str | None = None,
    overrides: Overrides = None,
) -> Path:
    """The folder of a model's safetensors, or its first GGUF file. After a colon may come a quantization."""
    name = model
    quantization = None
    if ":" in model and not os.path.exists(os.path.expanduser(model)):
        name, _, quantization = model.rpartition(":")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _in_folder(path.resolve(), quantization or None)
    if path.suffix == ".safetensors" and path.exists():
        raise StartupError(f"{model} is a file. Give the folder that holds config.json and {SINGLE_FILE}.")
    if path.is_file():
        # A link is not followed, since the rest of a split lies beside the link.
        return split_paths(path.absolute())[0]
    if _is_a_path(name):
        raise StartupError(f"There is no {'file' if path.suffix.lower() == '.gguf' else 'folder'} {name}.")
    with _hub_errors(name):
        return _on_the_hub(_Repository(name, revision, cache, overrides), quantization or None, progress)


def find_tokenizer(name: str, progress: Progress, cache: str | None = None) -> Path:
    """The folder that holds a tokenizer's files. Nothing else of a repository is downloaded."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path.resolve()
    if path.exists() or _is_a_path(name):
        raise StartupError(f"--tokenizer must be a repository, or a folder with tokenizer.json, not {name}.")

    import huggingface_hub

    with _hub_errors(name):
        cached = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json", cache)
        if isinstance(cached, str) and Path(cached).with_name("tokenizer_config.json").exists():
            return Path(cached).parent
        progress(f"Downloading the tokenizer of {name}")
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_TOKENIZER_FILES, cache_dir=cache))


def find_adapter(name: str, cache: str | None) -> Path:
    """The folder that holds an adapter's files."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path
    if path.exists() or _is_a_path(name) or "/" not in name:
        raise StartupError(f"There is no folder {name:.300}. Give the one that holds {ADAPTER_FILE}.")

    import huggingface_hub

    with _hub_errors(name):
        files = [ADAPTER_FILE, ADAPTER_WEIGHTS]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, cache_dir=cache))


def _is_a_path(name: str) -> bool:
    """Whether it cannot be a name on the hub."""
    is_a_bare_file = "/" not in name and name.lower().endswith(".gguf")
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or is_a_bare_file


def _in_folder(folder: Path, quantization: str | None) -> Path:
    if quantization is None and (any(folder.glob("*.safetensors")) or (folder / INDEX_FILE).exists()):
        return folder
    models = _gguf_models_in(folder)
    if quantization is None and not models:
        return folder
    return folder / choose(models, quantization, str(folder))


def _gguf_models_in(folder: Path) -> list[str]:
    """A large repository has a folder for each quantization."""
    return models_among(str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("*/*")))


def _on_the_hub(repository: _Repository, quantization: str | None, progress: Progress) -> Path:
    """The network is not asked if the hub's local cache surely has the model."""
    import huggingface_hub

    snapshot = _cached_snapshot(repository)
    if cached := _complete_model_in(snapshot, quantization):
        return cached
    try:
        files = huggingface_hub.list_repo_files(repository.name, revision=repository.revision)
    except Exception:
        # With no network, whatever was downloaded is all that there is to choose from.
        if not snapshot.is_dir():
            raise
        return _in_folder(snapshot, quantization)
    return _downloaded(repository, files, quantization, progress)


def _cached_snapshot(repository: _Repository) -> Path:
    """Where the hub's client keeps the revision's files. The folder may not exist."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache = Path(repository.cache or constants.HF_HUB_CACHE) / repo_folder_name(
        repo_id=repository.name, repo_type="model"
    )
    revision = repository.revision or "main"
    reference = cache / "refs" / revision
    commit = reference.read_text() if reference.is_file() else revision
    return cache / "snapshots" / commit


def _complete_model_in(snapshot: Path, quantization: str | None) -> Path | None:
    if quantization is None and _has_whole_safetensors(snapshot):
        return snapshot
    # With no quantization named, a config.json may mean that the repository has safetensors too.
    if quantization or not (snapshot / "config.json").exists():
        chosen = with_quantization(_gguf_models_in(snapshot), quantization or USUAL_QUANTIZATION)
        if chosen and all(path.exists() for path in split_paths(snapshot / chosen)):
            return snapshot / chosen
    return None


def _downloaded(
    repository: _Repository, files: list[str], quantization: str | None, progress: Progress
) -> Path:
    import huggingface_hub

    name, revision, cache, _ = repository
    models = models_among(files)
    if quantization or (models and SINGLE_FILE not in files and INDEX_FILE not in files):
        paths = []
        for part in split_paths(Path(choose(models, quantization, name))):
            progress(f"Downloading {part} from {name}")
            paths.append(
                huggingface_hub.hf_hub_download(name, part.as_posix(), revision=revision, cache_dir=cache)
            )
        return Path(paths[0])
    progress(f"Downloading {name}")
    return _downloaded_safetensors(repository, files)


def _downloaded_safetensors(repository: _Repository, files: list[str]) -> Path:
    """Of the weights it fetches only those that will be loaded. Many repositories hold a second copy."""
    import huggingface_hub

    def download(names: list[str], revision: str | None) -> Path:
        patterns = list(map(glob.escape, names))
        return Path(
            huggingface_hub.snapshot_download(
                repository.name, revision=revision, allow_patterns=patterns, cache_dir=repository.cache
            )
        )

    # The small files come first, so that a refusal costs no big download.
    folder = download(_SMALL_FILES, repository.revision)
    commit = folder.name  # The branch may move on meanwhile.
    refuse_a_lone_adapter(folder, repository.name)
    read_model_config(folder, repository.overrides)
    download([chosen_weights(folder) or (SINGLE_FILE if SINGLE_FILE in files else INDEX_FILE)], commit)
    shards = shard_names(folder)
    if missing := set(shards) - set(files):
        raise StartupError(
            f"{repository.name} lacks {min(missing)!r:.200}, which its index or a config names. "
            "Only safetensors are loaded. Its upload may be unfinished: try another --revision."
        )
    download([*shards, *module_configs(folder)], commit)
    record = _record_of_download(folder)
    write_entry(record, [b"whole"])
    prune(record.parent, _DOWNLOADS_KEPT)
    return folder


def _has_whole_safetensors(folder: Path) -> bool:
    try:
        needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *shard_names(folder)]
        needed += module_configs(folder)
        if _may_pool(folder) and not read_entry(_record_of_download(folder)):
            needed.append(MODULES_FILE)
    except StartupError:
        return False
    return all((folder / name).exists() for name in needed)


def _may_pool(folder: Path) -> bool:
    """If transformers fetched such a model, it left the files that say how it pools on the hub.

    An embedder may name a language model's architecture, but then no generation config was fetched.
    """
    has_pooled_head = head_of(read_json(folder / "config.json")) in POOLED_HEADS
    return has_pooled_head or not (folder / "generation_config.json").exists()


def _record_of_download(snapshot: Path) -> Path:
    """An entry in our own cache, which says that a file that the snapshot lacks is not on the hub either."""
    return cache_root() / "downloads" / key_of(snapshot)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The hub's client raises from several libraries, with no common base.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name} is not a file or a folder here, and could not be fetched from the Hugging Face hub "
            f"({reason}). Check the name, the revision and the network; a gated model needs `hf auth login`."
        ) from None
