"""A model on the device: its weights, its memory of sequences, and the graphs that run its steps."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.gpu.adapters import DeviceAdapters
from ringmill.actors.executor.backends.gpu.attention import Attention
from ringmill.actors.executor.backends.gpu.copies import copy_rows
from ringmill.actors.executor.backends.gpu.cuda import Graphs, Transfers
from ringmill.actors.executor.backends.gpu.operations import StepKind, TritonOperations
from ringmill.actors.executor.backends.gpu.plan_buffers import PlanBuffers
from ringmill.actors.executor.backends.gpu.recurrence import Recurrence
from ringmill.actors.executor.backends.gpu.storage import DeviceMatrix, DeviceStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.adapters import TargetNumbering
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.encoder import Encoder
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Ints

# A step is padded to the next of these sizes, each of which has graphs. A larger step needs none, since its
# kernels take longer to run than to launch.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128))
# Between them, steps of these sizes and the largest take each tile of linear.py and adapters.py. An expert
# has only a share of a step's rows, so the larger sizes are there for its tiles.
_WARM_SIZES = (1, 2, 32, 128, 512, 2048)


class DeviceModel:
    """It queues a step's work on the device, and leaves the waiting to its caller."""

    def __init__(
        self, config: EngineConfig, batch: Batch, team: Team, adapters: MappedAdapters | None, logit_rows: int
    ) -> None:
        torch.set_num_threads(1 if config.device == "cuda" else config.threads)
        self._config = config
        self._batch = batch
        self._team = team
        self._mapped_adapters = adapters
        self.storage = DeviceStorage(config)
        self.logits = torch.empty(logit_rows, config.model.vocab_size, device=config.device)
        # The last token that was drawn for each slot, where the next step finds it before the host has it.
        self.last_tokens = torch.zeros(config.slots, dtype=torch.int32, device=config.device)
        self._attention = Attention(config, batch, self.storage.tensors)
        self._recurrence = Recurrence(config, batch)
        self._adapters = DeviceAdapters(config)
        self.plans = PlanBuffers(config, batch, self._attention.tiling)
        self.ops = TritonOperations(
            config, self._attention, self._recurrence, self._adapters, self.last_tokens
        )
        self._transfers = Transfers(config.device)  # for what is no part of a step
        # By kind and bucket. The graph of a step that only decodes fills the logits. Any other step needs
        # only some rows', so its graph ends with the last mixer, and leaves that in `_graphs_hidden`.
        self.graphs: dict[StepKind, dict[int, Callable[[], None]]] = {}
        self._graphs_hidden: tuple[Tensor, ...] = ()
        self._hidden: tuple[Tensor, ...] = ()  # of the step at hand, unless that has filled the logits
        self._accept: Callable[[], None] = self._recurrence.accept
        self._layer_scales: list[float] = []

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        """New weights are written over the old ones, so the graphs stay valid."""
        config = self._config
        self.storage.tensors.rewind()
        numbering = TargetNumbering(self.storage)
        parameters = Parameters(config.model, checkpoint, numbering, progress)
        network = Encoder if config.model.is_encoder else Decoder
        self._network: Encoder[Tensor, DeviceMatrix] | Decoder[Tensor, DeviceMatrix] = network(
            parameters, self.ops
        )
        if config.max_loras:
            self._adapters.use(numbering)
        # A graph holds each layer's scale as a number. So the first load needs graphs, as do new scales.
        layer_scales = [layer.scale for layer in parameters.layers]
        if layer_scales == self._layer_scales:
            return
        self._layer_scales = layer_scales
        progress("Preparing kernels (compiling any that are not cached)")
        if not config.enforce_eager:
            self._capture_graphs()
        if config.device == "cuda":
            self.warm_up()

    def warm_up(self) -> None:
        """Run steps of every kind, so that every kernel is compiled and the most memory has been taken."""
        for kind, largest in self._largest_steps().items():
            for size in sorted({min(size, largest) for size in (*_WARM_SIZES, largest)}):
                self._upload_padding(size, kind)
                self._hidden = self._run_layers(kind)
                if not kind.only_decodes:
                    self._warm_last_layer(size)
                self._team.pulse()
        for memory in (*(blocks for _, blocks in self._attention.memory.by_kind), self._recurrence.states):
            if memory.numel():
                copy_rows(self._transfers, memory, np.zeros((1, 2), np.int32))
        self._transfers.drain()

    def launch(self, transfers: Transfers, sampled_count: int, *, has_prompt_entries: bool) -> None:
        """Run the layers over the batch."""
        size = int(self._batch.size[0])
        mapped = self._mapped_adapters
        kind = StepKind(
            only_decodes=sampled_count == size and not has_prompt_entries,
            has_adapters=mapped is not None and mapped.is_used,
            keeps_inputs=bool(self._config.states and self._batch.tentative.size[0]),
        )
        if mapped and kind.has_adapters:
            self._adapters.update(mapped)
        graphs = self.graphs.get(kind, {})
        bucket = min((bucket for bucket in graphs if bucket >= size), default=None)
        self.begin(transfers, bucket or size, kind)
        if bucket:
            graphs[bucket]()
            self._hidden = () if kind.only_decodes else self._graphs_hidden
        else:
            self._hidden = self._run_layers(kind)
        self._team.pulse()

    def begin(self, transfers: Transfers, size: int, kind: StepKind) -> None:
        """Put the batch, padded to `size`, where the operations read it, and copy its blocks and states."""
        transfers.begin()
        plan = self.plans.upload(transfers, size, self._mapped_adapters if kind.has_adapters else None)
        self.ops.begin(plan, size, kind)
        for use, blocks in self._attention.memory.by_kind:
            copy_rows(transfers, blocks, use.copies[: use.copy_count[0], :2])
        if self._config.states:
            self._recurrence.start_states(transfers)

    def fill_logits(self, transfers: Transfers, entries: Ints) -> None:
        """Give these entries of the step the first rows of `logits`. A decoding step has them already."""
        if self._hidden:
            self._fill_logits(self.ops.pick(self._hidden, transfers.upload(entries)))

    def hidden_states(self, transfers: Transfers, entries: Ints) -> Tensor:
        return self._network.hidden_states(*self.ops.pick(self._hidden, transfers.upload(entries))).float()

    def accept(self) -> None:
        """Take the batch's accepted chunks into the recurrent states."""
        self._transfers.drain()
        self._recurrence.upload_accepted(self._transfers)
        self._accept()

    def _run_layers(self, kind: StepKind) -> tuple[Tensor, ...]:
        """Returns what the last mixer gave. A step that only decodes fills the logits instead."""
        hidden = self._network.forward()
        if not kind.only_decodes:
            return hidden
        self._fill_logits(hidden)
        return ()

    def _fill_logits(self, hidden: Sequence[Tensor]) -> None:
        assert isinstance(self._network, Decoder)
        self.logits[: len(hidden[0])] = self._network.logits(*hidden)

    def _warm_last_layer(self, size: int) -> None:
        """Run what follows the last mixer, on as many rows as a step of this size can ask for."""
        if self._config.model.pooler:
            self.hidden_states(self._transfers, np.arange(size, dtype=np.int32))
        else:
            self.fill_logits(self._transfers, np.arange(min(size, len(self.logits)), dtype=np.int32))

    def _largest_steps(self) -> dict[StepKind, int]:
        """The kinds of step that there can be, each with the most entries that it can have."""
        config = self._config
        can_keep_inputs = config.speculation and config.model.state_values > 0
        possible = itertools.product(
            (False,) if config.model.pooler else (False, True),
            (False, True) if config.max_loras else (False,),
            (False, True) if can_keep_inputs else (False,),
        )
        largest = {}
        for kind in itertools.starmap(StepKind, possible):
            most = config.max_step_tokens
            if kind.only_decodes:
                most = min(most, config.max_sampled_rows)
            if kind.keeps_inputs:
                most = min(most, config.max_drafted_step)
            largest[kind] = most
        return largest

    def _upload_padding(self, size: int, kind: StepKind) -> None:
        """Begin a step that is all padding."""
        self._transfers.drain()
        self._batch.clear()
        self.begin(self._transfers, size, kind)

    def _capture_graphs(self) -> None:
        self.graphs.clear()
        graphs = Graphs(capture=self._config.device == "cuda")
        for kind, largest in self._largest_steps().items():
            self.graphs[kind] = {}
            for size in sorted({min(bucket, largest) for bucket in BUCKETS}, reverse=True):
                self._upload_padding(size, kind)
                self.graphs[kind][size] = graphs.add(functools.partial(self._run_for_a_graph, kind))
                self._team.pulse()
        if any(kind.keeps_inputs for kind in self.graphs):
            self._recurrence.upload_accepted(self._transfers)
            self._accept = graphs.add(self._recurrence.accept)

    def _run_for_a_graph(self, kind: StepKind) -> None:
        hidden = self._run_layers(kind)
        if not hidden:
            return
        # The first call is never captured, so this is outside the graphs' memory.
        if not self._graphs_hidden:
            rows = min(BUCKETS[-1], self._config.max_step_tokens)
            self._graphs_hidden = tuple(part.new_empty(rows, part.shape[1]) for part in hidden)
        for kept, part in zip(self._graphs_hidden, hidden, strict=True):
            kept[: len(part)] = part
