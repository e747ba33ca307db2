"""Keeps two steps in flight, so that the device has the next one while the host reads the last."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.cuda import Courier, Graphs
from ringmill.actors.executor.backends.gpu.operations import TritonOperations
from ringmill.actors.executor.backends.gpu.outcomes import note_tokens
from ringmill.actors.executor.backends.gpu.parcel import Parcel, pack
from ringmill.actors.executor.backends.gpu.sampler import DeviceSampler, Drawing
from ringmill.actors.executor.backends.tensors import TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.rows import recalled
from ringmill.actors.executor.sampling.workspace import Workspace, scoring_rows
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.layout import STEPS_IN_FLIGHT
from ringmill.shm.records import PLAN

# A decode step is padded to the next of these sizes, each of which has a graph.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))
_NO_PLAN = np.zeros(0, PLAN)


@dataclass
class _Flight:
    plan: Array
    courier: Courier
    scored: list[Drawing] = field(default_factory=list)
    sampled: Drawing | None = None
    failures: dict[int, str] = field(default_factory=dict)


class DeviceRunner:
    depth = STEPS_IN_FLIGHT

    def __init__(
        self, config: EngineConfig, batch: Batch, space: Workspace, team: Team, fill_masks: FillMasks
    ) -> None:
        torch.set_num_threads(1 if config.device == "cuda" else config.threads)
        self._config, self._batch, self._space, self._team = config, batch, space, team
        self._host_words = np.zeros(sum(Parcel.sizes(config)), np.int32)
        self._device_words = torch.zeros(len(self._host_words), dtype=torch.int32, device=config.device)
        self._host = Parcel.view(self._host_words, config)
        self._device = Parcel.view(self._device_words, config)
        self.storage = TorchStorage(config)
        self.sampler = DeviceSampler(config, batch, space, self._host.ids, fill_masks)
        self.ops = TritonOperations(config, self.storage, self._device, self.sampler.newest)
        self._awaited = np.full(config.slots, -1, np.int32)
        self._couriers = deque(Courier(config.device) for _ in range(self.depth))
        self._flights: deque[_Flight] = deque()
        self._graphs: dict[int, Callable[[], None]] = {}

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        config = self._config
        self._graphs.clear()
        vars(self).pop("_decoder", None)  # there may be no room for two
        self._decoder = Decoder(Parameters(config.model, checkpoint, self.storage, progress), self.ops)
        progress("Preparing kernels (the first start compiles them, which takes a minute)")
        graphs = Graphs(capture=config.device == "cuda" and not config.enforce_eager)
        on_gpu = config.device == "cuda"
        most = min(config.max_num_seqs, config.max_step_tokens)
        for size in reversed([] if config.enforce_eager else [size for size in BUCKETS if size <= most]):
            self._send_padding(size)
            self._graphs[size] = graphs.add(functools.partial(self._decode, size))
            self._team.pulse()
        if on_gpu:
            self.rehearse()

    def rehearse(self) -> None:
        """Run a step as large as any, so that every kernel is compiled and the most memory has been taken."""
        courier = self._couriers[0]
        for size, singles in ((1, 1), (self._config.max_step_tokens, self._config.max_step_tokens - 1)):
            self._send_padding(size)
            self.ops.begin(size, singles, size)
            hidden = self._decoder.forward()
        self.ops.copy_blocks(1)
        self._fill_logits(hidden, self._device.sampled.new_zeros(len(self._space.rows)))
        self.sampler.rehearse(courier)
        courier.seal()
        courier.wait()

    def launch(self, plan: Array, scored: Ints, sampled: Ints) -> None:
        self._couriers.rotate()
        flight, size = _Flight(plan, self._couriers[0]), int(self._batch.size[0])
        decoding = size == len(plan) and not len(scored)
        bucket = min((each for each in self._graphs if decoding and each >= size), default=0)
        self.send(flight.courier, plan, bucket or size)
        if bucket:
            self._graphs[bucket]()
        else:
            hidden, chunk = self._decoder.forward(), scoring_rows(self._config)
            for first in range(0, len(scored), chunk):
                entries = scored[first : first + chunk]
                self._fill_logits(hidden, flight.courier.upload(entries))
                flight.scored.append(self.sampler.score(flight.courier, entries))
            if len(sampled):
                self._fill_logits(hidden, self._device.sampled[: len(sampled)])
        if len(sampled):
            flight.sampled = self.sampler.sample(
                flight.courier, plan, sampled, self._catch_up, flight.failures
            )
            rows = flight.sampled.rows
            drawn = self._space.table.settings["draws_tokens"][rows["slot"]]
            self._awaited[rows["slot"]] = np.where(drawn, rows["position"], -1)
        flight.courier.seal()
        self._flights.append(flight)
        self._team.pulse()

    def wait(self, unless: Callable[[], bool]) -> bool:
        return self._flights[0].courier.wait(unless)

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        flight = self._flights.popleft()
        self._land(flight)
        if flight.scored:
            yield from map(self.sampler.read, flight.scored)
            yield from recalled(self._space, flight.plan)
        if flight.sampled:
            yield self.sampler.read(flight.sampled)
            self._space.rows[: len(flight.sampled.rows)] = flight.sampled.rows
        failures |= flight.failures

    def send(self, courier: Courier, plan: Array, size: int) -> None:
        """Put the batch, padded to `size`, where the operations read it, and make its block copies."""
        config, batch, host = self._config, self._batch, self._host
        singles, tiles, words = pack(
            host, batch, plan, self._awaited, size, self.ops.tile_size, config.block_size, config.blocks
        )
        courier.begin()
        courier.upload(
            self._host_words[: len(self._host_words) - len(host.tables) + words], self._device_words
        )
        self.ops.begin(size, singles, tiles)
        if batch.copy_count[0]:
            self.ops.copy_blocks(int(batch.copy_count[0]))

    def _send_padding(self, size: int) -> None:
        courier = self._couriers[0]
        courier.seal()
        courier.wait()
        self._batch.size[0] = self._batch.copy_count[0] = self._host.copies[:3] = 0
        self.send(courier, _NO_PLAN, size)

    def _decode(self, size: int) -> None:
        self.ops.begin(size, size, size)
        self._fill_logits(self._decoder.forward(), self._device.sampled[:size])

    def _fill_logits(self, hidden: tuple[Tensor, Tensor], entries: Tensor) -> None:
        self.sampler.logits[: len(entries)] = self._decoder.logits(
            *(part.index_select(0, entries) for part in hidden)
        )

    def _catch_up(self) -> None:
        for flight in self._flights:
            self._land(flight)

    def _land(self, flight: _Flight) -> None:
        flight.courier.wait()
        if flight.sampled:
            note_tokens(self._space.table, flight.sampled.rows, flight.sampled.outcomes, self._awaited)
