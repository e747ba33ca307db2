"""The two ends of a DevicePlan's way to the device."""

from typing import NamedTuple

import numpy as np
import torch
from triton import next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.device_plan import DevicePlan, Paging, Tiling, write_device_plan
from ringmill.actors.executor.batch import Batch
from ringmill.shm.arrays import Ints


class _Layout(NamedTuple):
    """The views for steps up to some size."""

    on_host: DevicePlan
    on_device: DevicePlan
    words_before_tables: int


class PlanBuffers:
    """One buffer on the host and one on the device, with a layout for each power of two of entries.

    So a small step has little to upload, and a graph always finds its fields in the same places.
    """

    def __init__(self, config: EngineConfig, batch: Batch, tiling: Tiling) -> None:
        self._batch = batch
        self._tiling = tiling
        self._paging = Paging(config.block_size, config.block_bytes > 0, config.window_blocks > 0)
        # For each slot, the position whose token only the device has so far, or -1.
        self.pending_positions = np.full(config.slots, -1, np.int32)
        powers = [1 << bit for bit in range(next_power_of_2(config.max_step_tokens).bit_length())]
        sizes = {entries: DevicePlan.sizes(config, tiling, entries) for entries in powers}
        self._host_words = np.zeros(sum(sizes[powers[-1]]), np.int32)
        self._device_words = torch.zeros(len(self._host_words), dtype=torch.int32, device=config.device)
        self._layouts = {
            entries: _Layout(
                DevicePlan.view(self._host_words, each),
                DevicePlan.view(self._device_words, each),
                sum(each[:-1]),
            )
            for entries, each in sizes.items()
        }
        # The ids come first, so they are in the same place in every layout.
        self.host_ids: Ints = self._layouts[powers[-1]].on_host.ids

    def upload(self, transfers: Transfers, size: int, adapters: MappedAdapters | None) -> DevicePlan:
        """Send the batch, padded to `size` entries. `adapters` is None unless the step has some."""
        layout = self._layouts[next_power_of_2(size)]
        if adapters:
            count = self._batch.size[0]
            layout.on_host.adapter_places[:count] = adapters.places_of(self._batch.slots[:count])
        table_words = write_device_plan(
            layout.on_host, self._batch, self.pending_positions, size, self._tiling, self._paging
        )
        transfers.upload(self._host_words[: layout.words_before_tables + table_words], self._device_words)
        return layout.on_device
