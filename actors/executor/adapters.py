"""The adapters that the executor has mapped.

A sequence's settings name its adapter's place, key and file. So the executor is told nothing else, and a new
executor needs no catching up. The front gives a place to another adapter only when no slot has the last one.
"""

from pathlib import Path

import numpy as np

from ringmill.actors.model.adapters import Factors, map_factors
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Ints


class MappedAdapters:
    """One adapter for each place. Place 0 is for sequences that have none."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._settings = ports.table.settings
        self._place_of_slot = self._settings["adapter_place"]
        places = 1 + ports.config.max_loras
        self.factors: list[dict[int, Factors]] = [{} for _ in range(places)]  # by place, and then by target
        self.keys = np.zeros(places, np.int64)
        self.is_used = False  # by the step at hand

    def begin_step(self, slots: Ints) -> None:
        """Map those of these slots' adapters that are new."""
        places = self._place_of_slot[slots]
        self.is_used = bool(places.any())
        if not self.is_used:
            return
        is_new = self.keys[places] != self._settings["adapter_key"][slots]
        # Many slots may have the same new adapter, and any one of them can name its file.
        slot_of_place = dict(zip(places[is_new].tolist(), slots[is_new].tolist(), strict=True))
        for place, slot in slot_of_place.items():
            front_pid = self._ports.counters.actors["pid"][0]
            settings = self._settings[slot]
            self.factors[place] = map_factors(Path(f"/proc/{front_pid}/fd/{settings['adapter_file']}"))
            self.keys[place] = settings["adapter_key"]

    def places_of(self, slots: Ints) -> Ints:
        places: Ints = self._place_of_slot[slots]
        return places
