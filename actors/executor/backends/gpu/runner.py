"""Keeps two steps in flight, so that the device has the next one while the host reads the last."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.attention import PagedAttention
from ringmill.actors.executor.backends.gpu.cuda import Graphs, Transfers
from ringmill.actors.executor.backends.gpu.device_plan import DevicePlan
from ringmill.actors.executor.backends.gpu.operations import TritonOperations
from ringmill.actors.executor.backends.gpu.plan_buffers import PlanBuffers
from ringmill.actors.executor.backends.gpu.sampler import DeviceSampler, PendingRows
from ringmill.actors.executor.backends.gpu.sampling_outputs import read_tokens
from ringmill.actors.executor.backends.tensors import Matrix, TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.logprobs import cached_prompt_logprobs
from ringmill.actors.executor.sampling.workspace import Workspace, prompt_chunk_rows
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.operations import Operations
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.layout import STEPS_IN_FLIGHT
from ringmill.shm.records import PLAN

# A step is padded to the next of these sizes, each of which has graphs. A larger step needs none, since its
# kernels take longer to run than to launch.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128))
_NO_PLAN = np.zeros(0, PLAN)


@dataclass
class _StepInFlight:
    """A step that has been launched, with all that is needed to read it when the device has finished it."""

    plan: Array
    transfers: Transfers
    prompt_chunks: list[PendingRows] = field(default_factory=list)
    sampled: PendingRows | None = None
    failures: dict[int, str] = field(default_factory=dict)


class DeviceRunner:
    """The Runner of the `triton` backend. `launch` queues a whole step on the device, sampling included."""

    depth = STEPS_IN_FLIGHT

    def __init__(
        self, config: EngineConfig, batch: Batch, space: Workspace, team: Team, fill_masks: FillMasks
    ) -> None:
        torch.set_num_threads(1 if config.device == "cuda" else config.threads)
        self._config = config
        self._batch = batch
        self._space = space
        self._team = team
        self.storage = TorchStorage(config)
        self._attention = PagedAttention(config, self.storage)
        self._plans = PlanBuffers(config, batch, self._attention.tiling)
        self.sampler = DeviceSampler(config, batch, space, self._plans.host_ids, fill_masks)
        self.ops = TritonOperations(config, self._attention, self.sampler.last_tokens)
        # For each slot, the position whose token only the device has so far, or -1.
        self._pending_positions = np.full(config.slots, -1, np.int32)
        self._transfers = deque(Transfers(config.device) for _ in range(self.depth))
        self._in_flight: deque[_StepInFlight] = deque()
        # By bucket. A decode graph fills the logits. Any other step needs only some rows', so its graph ends
        # with the last mixer, and leaves what that gave in `_hidden`.
        self._decode_graphs: dict[int, Callable[[], None]] = {}
        self._forward_graphs: dict[int, Callable[[], None]] = {}
        self._hidden: tuple[Tensor, ...] = ()
        self._is_loaded = False

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        """New weights are written over the old ones, so the graphs stay valid."""
        config = self._config
        self.storage.rewind()
        # A model that needs an operation which this backend lacks has been refused by `missing_from_triton`.
        ops = cast(Operations[Tensor, Matrix], self.ops)
        self._decoder = Decoder(Parameters(config.model, checkpoint, self.storage, progress), ops)
        if self._is_loaded:
            return
        self._is_loaded = True
        progress("Preparing kernels (compiling any that are not cached)")
        if not config.enforce_eager:
            self._capture_graphs()
        if config.device == "cuda":
            self.warm_up()

    def warm_up(self) -> None:
        """Run a step as large as any, so that every kernel is compiled and the most memory has been taken."""
        transfers = self._transfers[0]
        zeros = self.sampler.last_tokens.new_zeros
        for size, sampled_count in ((1, 1), (self._config.max_step_tokens, len(self._space.rows))):
            self._upload_padding(size)
            self.ops.begin(self._plans.on_device(size), size, has_prefills=size > 1)
            self._fill_logits(self._decoder.forward(), zeros(sampled_count))
        self._attention.copy_blocks(zeros(3), 1)
        self.sampler.warm_up(transfers)
        transfers.end()
        transfers.wait()

    def launch(self, plan: Array, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self._transfers.rotate()
        step = _StepInFlight(plan, self._transfers[0])
        size = int(self._batch.size[0])
        is_decode = size == len(plan) and not len(prompt_entries)
        if is_decode and (bucket := _bucket_for(size, self._decode_graphs)):
            self.upload_plan(step.transfers, plan, bucket)
            self._decode_graphs[bucket]()
        else:
            self._launch_forward(step, prompt_entries, len(sampled_entries))
        if len(sampled_entries):
            step.sampled = self.sampler.launch_sampling(
                step.transfers, plan, sampled_entries, self._wait_for_tokens, step.failures
            )
            rows = step.sampled.rows
            draws_tokens = self._space.table.settings["draws_tokens"][rows["slot"]]
            self._pending_positions[rows["slot"]] = np.where(draws_tokens, rows["position"], -1)
        step.transfers.end()
        self._in_flight.append(step)
        self._team.pulse()

    def wait(self, unless: Callable[[], bool]) -> bool:
        return self._in_flight[0].transfers.wait(unless)

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        step = self._in_flight.popleft()
        self._receive_tokens(step)
        if step.prompt_chunks:
            yield from map(self.sampler.read, step.prompt_chunks)
            yield from cached_prompt_logprobs(self._space, step.plan)
        if step.sampled:
            yield self.sampler.read(step.sampled)
            self._space.rows[: len(step.sampled.rows)] = step.sampled.rows
        failures |= step.failures

    def upload_plan(self, transfers: Transfers, plan: Array, size: int) -> DevicePlan:
        """Put the batch, padded to `size`, where the operations read it, and make its block copies."""
        transfers.begin()
        device_plan = self._plans.upload(transfers, plan, self._pending_positions, size)
        self.ops.begin(device_plan, size, has_prefills=self._batch.size[0] > len(plan))
        if copy_count := int(self._batch.blocks.copy_count[0]):
            self._attention.copy_blocks(device_plan.copies, copy_count)
        return device_plan

    def _launch_forward(self, step: _StepInFlight, prompt_entries: Ints, sampled_count: int) -> None:
        """Run the layers and the prompts' logprobs, and fill the logits of the rows that sample."""
        size = int(self._batch.size[0])
        bucket = _bucket_for(size, self._forward_graphs)
        device_plan = self.upload_plan(step.transfers, step.plan, bucket or size)
        if bucket:
            self._forward_graphs[bucket]()
            hidden = self._hidden
        else:
            hidden = self._decoder.forward()
        chunk_rows = prompt_chunk_rows(self._config)
        for first in range(0, len(prompt_entries), chunk_rows):
            entries = prompt_entries[first : first + chunk_rows]
            self._fill_logits(hidden, step.transfers.upload(entries))
            step.prompt_chunks.append(self.sampler.launch_prompt_logprobs(step.transfers, entries))
        if sampled_count:
            self._fill_logits(hidden, device_plan.sampled_entries[:sampled_count])

    def _upload_padding(self, size: int) -> None:
        """Upload a plan that is all padding."""
        transfers = self._transfers[0]
        transfers.end()
        transfers.wait()
        self._batch.size[0] = self._batch.blocks.copy_count[0] = 0
        self.upload_plan(transfers, _NO_PLAN, size)

    def _capture_graphs(self) -> None:
        config = self._config
        graphs = Graphs(capture=config.device == "cuda")
        most_rows = min(config.max_num_seqs, config.max_step_tokens)
        for by_bucket, run, most in (
            (self._forward_graphs, self._forward, config.max_step_tokens),
            (self._decode_graphs, self._decode, most_rows),
        ):
            for size in sorted({min(bucket, most) for bucket in BUCKETS}, reverse=True):
                self._upload_padding(size)
                by_bucket[size] = graphs.add(functools.partial(run, size))
                self._team.pulse()

    def _forward(self, size: int) -> None:
        self.ops.begin(self._plans.on_device(size), size, has_prefills=True)
        hidden = self._decoder.forward()
        if not self._hidden:  # The first call is never captured, so this is outside the graphs' memory.
            rows = min(BUCKETS[-1], self._config.max_step_tokens)
            self._hidden = tuple(part.new_empty(rows, part.shape[1]) for part in hidden)
        for kept, part in zip(self._hidden, hidden, strict=True):
            kept[:size] = part

    def _decode(self, size: int) -> None:
        device_plan = self._plans.on_device(size)
        self.ops.begin(device_plan, size, has_prefills=False)
        self._fill_logits(self._decoder.forward(), device_plan.sampled_entries[:size])

    def _fill_logits(self, hidden: tuple[Tensor, ...], entries: Tensor) -> None:
        self.sampler.logits[: len(entries)] = self._decoder.logits(
            *(part.index_select(0, entries) for part in hidden)
        )

    def _wait_for_tokens(self) -> None:
        for step in self._in_flight:
            self._receive_tokens(step)

    def _receive_tokens(self, step: _StepInFlight) -> None:
        step.transfers.wait()
        if step.sampled:
            read_tokens(self._space.table, step.sampled.rows, step.sampled.outputs, self._pending_positions)


def _bucket_for(size: int, buckets: Iterable[int]) -> int | None:
    """The smallest that holds this many entries, if any does."""
    return min((bucket for bucket in buckets if bucket >= size), default=None)
