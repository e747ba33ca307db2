"""An adapter in shared memory, where it outlives the actors and its source."""

import functools
import itertools
import logging
import math
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ringmill.actors.config import EngineConfig, value_bytes
from ringmill.actors.errors import RequestError, StartupError
from ringmill.actors.forks import keep_from_forks
from ringmill.actors.model.adapters import Factors, room_for, write_factors
from ringmill.loading import machine
from ringmill.loading.adapters.config import LoraConfig
from ringmill.loading.adapters.factors import FactorReader
from ringmill.loading.adapters.modules import Modules
from ringmill.loading.adapters.sources import AdapterSource, Unchecked, open_adapter
from ringmill.loading.families import Settings
from ringmill.options import EngineOptions, format_size

logger = logging.getLogger("ringmill")

MOST_ADAPTERS = 256  # Each holds a descriptor.
_LONGEST_NAME = 256
_keys = itertools.count(1)


class Adapter:
    """One version of one adapter. Its memory is freed when nothing refers to it any more."""

    def __init__(self, factors: Mapping[int, Factors], source: Unchecked) -> None:
        self.key = next(_keys)
        self.place = source.place
        self.settings = source.settings
        self.is_current = True  # It has been neither replaced nor unloaded.
        self.file = keep_from_forks(open(os.memfd_create("ringmill-adapter"), "wb"))  # noqa: SIM115
        self.close = weakref.finalize(self, _free, self.file)
        factors = {target: Factors(*map(np.ascontiguousarray, pair)) for target, pair in factors.items()}
        write_factors(self.file, factors)
        digest = xxhash.xxh3_128(repr([(target, len(pair.b)) for target, pair in factors.items()]).encode())
        for values in itertools.chain(*factors.values()):
            digest.update(values.data)
        self.digest = digest.digest()


def _free(file: BinaryIO) -> None:
    """The executor may still have it mapped, but will not read it again. Emptying it frees it even so."""
    with file, suppress(OSError):  # In a forked child it is no longer that file.
        file.truncate(0)


class AdapterReader:
    """Makes adapters for one model. Reading is slow, so call it in a thread."""

    def __init__(self, settings: Settings, config: EngineConfig, options: EngineOptions) -> None:
        self._settings = settings
        self._config = config
        self._options = options

    def read(
        self, name: str, source: AdapterSource, config: Any = None, replaced: Adapter | None = None
    ) -> Adapter:
        """Tensors that come with no config take that of the adapter that they replace."""
        self.check_name(name)
        try:
            adapter = open_adapter(source, config, self._options)
            if adapter.settings is None and replaced:
                adapter = adapter._replace(settings=replaced.settings)
            lora_config = LoraConfig.read(adapter.settings or _config_with_no_scale(name, adapter))
            _check_memory(adapter)
            factors = FactorReader(adapter, lora_config, self._modules, self._options.max_lora_rank).read()
            self._check_room(factors)
            if adapter.place:
                self._warn_of_another_base(name, lora_config.base_model_name_or_path)
            return Adapter(factors, adapter)
        except (StartupError, OSError, ValueError) as error:
            raise RequestError(f"The adapter {name} was not loaded. {error}", "lora_path") from None

    def read_all(self, paths: Mapping[str, Any]) -> dict[str, Adapter]:
        """Those that an engine starts with."""
        if len(paths) > MOST_ADAPTERS:
            raise StartupError(f"--lora-modules has {len(paths):,} adapters; the limit is {MOST_ADAPTERS}.")
        try:
            return {name: self.read(name, path) for name, path in paths.items()}
        except RequestError as error:
            raise StartupError(str(error)) from None

    def check_name(self, name: object) -> None:
        if not self._config.max_loras:
            raise RequestError(
                "Adapters are off. Start the engine with --enable-lora (enable_lora=True).", "lora_name"
            )
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise RequestError(
                f"An adapter's name must be 1 to {_LONGEST_NAME} printable characters.", "lora_name"
            )

    @functools.cached_property
    def _modules(self) -> Modules:
        return Modules(self._settings, self._config.model)

    def _check_room(self, factors: Mapping[int, Factors]) -> None:
        config = self._config
        if config.adapter_room and room_for(factors) > config.adapter_room:
            needed = room_for(factors) * value_bytes(config.dtype)
            raise ValueError(
                f"It takes {format_size(needed)} on the GPU, and each of the {config.max_loras} places for "
                f"adapters has {format_size(config.adapter_room * value_bytes(config.dtype))}. "
                f"Give --adapter-memory-bytes {needed * config.max_loras}, or less with fewer --max-loras."
            )

    def _warn_of_another_base(self, name: str, base: str) -> None:
        """It is no error, since copies of one model go by many names."""
        served = self._config.model_name
        if PurePath(base).name.casefold() not in served.casefold():
            logger.warning("The adapter %s was trained on %.200r. Is %s that model?", name, base, served)


def _config_with_no_scale(name: str, adapter: Unchecked) -> dict[str, Any]:
    logger.warning("The adapter %s came with no config, so lora_alpha is taken to equal its rank.", name)
    ranks = {tensor.shape[:1] for each, (tensor, _) in adapter.tensors.items() if ".lora_A." in each}
    if len(ranks) > 1:
        raise ValueError("Its tensors have several ranks, so give its config too.")
    rank = max(itertools.chain(*ranks), default=1)
    return {"r": rank, "lora_alpha": rank}


def _check_memory(adapter: Unchecked) -> None:
    """It is held twice for a moment, and in float32."""
    needed = 8 * sum(
        math.prod(tensor.shape) for name, (tensor, _) in adapter.tensors.items() if ".lora_" in name
    )
    if needed > (memory := machine.usable_memory()):
        raise ValueError(f"Loading it takes {format_size(needed)}, and {format_size(memory)} is available.")
