"""Launches the sampling of a step's rows, and reads it when it has come back from the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ringmill.actors.config import MAX_BEAM_WIDTH, MAX_CANDIDATES_PER_BEAM, EngineConfig
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.kernels import sampling
from ringmill.actors.executor.backends.gpu.largest import largest
from ringmill.actors.executor.backends.gpu.model import DeviceModel
from ringmill.actors.executor.backends.gpu.sampling_inputs import (
    ROW_INPUT,
    SamplingInputs,
    write_adjustments,
    write_rows,
)
from ringmill.actors.executor.backends.gpu.sampling_outputs import (
    CANDIDATE_OUTPUT,
    ROW_OUTPUT,
    read_candidates,
    read_logprobs,
    read_tokens,
)
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks
from ringmill.actors.executor.processors import Processors
from ringmill.actors.executor.sampling.adjustments import EDIT, PENDING_BAN
from ringmill.actors.executor.sampling.beams import list_searches
from ringmill.actors.executor.sampling.rows import fail_rows, list_rows
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import precompile

_CHUNK = 4096
_WARPS = 16
_NO_TOP = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int64)
_UNRANKED = np.zeros(0, CANDIDATE_OUTPUT)


class PendingSearch(NamedTuple):
    """One search's candidates, on their way from the device. See `read_candidates`."""

    rows: slice
    scores: Array
    indices: Array
    ranked: Array


@dataclass
class PendingRows:
    """Rows of logits that the device is sampling. Its downloads are valid once the step is done."""

    rows: Array  # a copy of the workspace's, which the next step overwrites
    record_count: int
    for_prompt: bool
    outputs: Array  # ROW_OUTPUT
    top: tuple[Array, Array]  # the logits and the ids of the top tokens
    searches: list[PendingSearch] = field(default_factory=list)


class DeviceSampler:
    """Turns the model's logits into tokens, logprobs and beam candidates, on the device."""

    def __init__(
        self, config: EngineConfig, batch: Batch, space: Workspace, model: DeviceModel, fill_masks: FillMasks
    ) -> None:
        self._config = config
        self._batch = batch
        self._space = space
        self._ids = model.plans.host_ids
        self._fill_masks = fill_masks
        rows = len(space.rows)
        chunk = min(_CHUNK, next_power_of_2(space.vocab_size))
        self._constants = {"V": space.vocab_size, "CHUNK": chunk, "num_warps": _WARPS}

        def words(count: int) -> Tensor:
            return torch.zeros(count, dtype=torch.int32, device=config.device)

        # The model's logits, and after them the adjusted copies of the same rows.
        self.logits = model.logits
        self._adjusted = self.logits[rows:]
        self.last_tokens = model.last_tokens
        self._row_inputs = words(rows * ROW_INPUT.itemsize // 4)
        self._row_outputs = words(rows * ROW_OUTPUT.itemsize // 4)
        self._inputs = SamplingInputs.create(config, space)
        self._edits = np.zeros(1, EDIT)
        self._bans = np.zeros(1, PENDING_BAN)
        self._processors = Processors(config, space, self._adjusted)
        self._precompile()

    def launch_prompt_logprobs(self, transfers: Transfers, entries: Ints) -> PendingRows:
        record_count, _ = list_rows(self._space, self._batch, entries, True)
        top_rows, largest_k, _, _ = write_rows(self._space, self._inputs, self._ids, entries, True)
        transfers.upload(self._inputs.rows[: len(entries)].view(np.int32), self._row_inputs)
        return self._draw(transfers, len(entries), record_count, top_rows, largest_k, for_prompt=True)

    def launch_sampling(
        self,
        transfers: Transfers,
        plan: Array,
        entries: Ints,
        wait_for_tokens: Callable[[], None],
        failures: dict[int, str],
    ) -> PendingRows:
        """`wait_for_tokens` returns when the table has the tokens of every earlier step."""
        space = self._space
        record_count, any_adjusted = list_rows(space, self._batch, entries, False)
        pending = self._launch_round(transfers, plan, record_count, any_adjusted, wait_for_tokens, failures)
        list_searches(space, plan)
        for search in space.searches[: space.search_count[0]]:
            rows = slice(int(search["first_row"]), int(search["first_row"] + search["row_count"]))
            scores = self._adjusted[rows]
            if search["prunes_stop_ids"]:
                start, end = space.table.settings["stop_ids"][search["slot"]]
                stop_ids = space.table.arena[start:end]
                scores = _prune_stop_ids(transfers, scores, stop_ids, int(search["width"]))
            pending.searches.append(
                self._search(transfers, rows, scores, int(search["capacity"]), search["wants_logprobs"])
            )
        return pending

    def launch_next_round(self, transfers: Transfers, plan: Array, failures: dict[int, str]) -> PendingRows:
        """Draw from those of the last step's rows that now have the turn, all of which are adjusted."""
        return self._launch_round(transfers, plan, 0, True, lambda: None, failures)

    def read(self, pending: PendingRows) -> Array:
        """Write the searches' candidates, and return the rows' LOGPROBS records."""
        space = self._space
        for rows, scores, indices, ranked in pending.searches:
            read_candidates(
                space.table,
                pending.rows[rows],
                pending.outputs[rows],
                scores,
                indices,
                ranked,
                space.vocab_size,
            )
        read_logprobs(space, pending.rows, pending.outputs, *pending.top, pending.for_prompt)
        return np.asarray(space.logprob_records[: pending.record_count])

    def warm_up(self, transfers: Transfers) -> None:
        """Launch every kernel at its largest, on rows that ask for nothing."""
        config = self._config
        rows = self._inputs.rows
        rows[:] = 0
        rows["adjusted_row"] = rows["logprobs_row"] = self._inputs.top_rows[:] = np.arange(len(rows))
        self.logits.zero_()
        sent = transfers.upload(rows.view(np.int32), self._row_inputs)
        # No row is adjusted, so any tensor of words can stand for the edits, the bans and the masks.
        sampling.adjust_logits[(1,)](self.logits, sent, sent, sent, sent, self.last_tokens, **self._constants)
        self._draw(transfers, len(rows), 0, len(rows), config.max_logprobs, for_prompt=True)
        width = min(MAX_BEAM_WIDTH, config.max_num_seqs)
        scores = _prune_stop_ids(transfers, self._adjusted[:width], np.zeros(1, np.int32), width)
        self._search(transfers, slice(0, width), scores, width * MAX_CANDIDATES_PER_BEAM, True)

    def _launch_round(
        self,
        transfers: Transfers,
        plan: Array,
        record_count: int,
        any_adjusted: bool,
        wait_for_tokens: Callable[[], None],
        failures: dict[int, str],
    ) -> PendingRows:
        space = self._space
        count = int(space.row_count[0])
        entries = self._batch.sampled_entries[:count]
        top_rows, largest_k, edit_bound, must_wait = write_rows(
            space, self._inputs, self._ids, entries, False
        )
        if any_adjusted:
            if must_wait:
                wait_for_tokens()
            failed = self._fill_masks(plan)
            adjust = self._upload_adjustments(transfers, count, edit_bound)
            adjust()
            failed |= self._processors.apply(start_over=adjust)
            if failed:
                fail_rows(space, failed, failures)
        else:
            transfers.upload(self._inputs.rows[:count].view(np.int32), self._row_inputs)
        return self._draw(transfers, count, record_count, top_rows, largest_k, for_prompt=False)

    def _upload_adjustments(self, transfers: Transfers, count: int, edit_bound: int) -> Callable[[], None]:
        """Upload the rows with their adjustments. Returns a function that launches `adjust_logits`."""
        if len(self._edits) <= edit_bound:
            self._edits = np.zeros(2 * edit_bound, EDIT)
            self._bans = np.zeros(2 * edit_bound, PENDING_BAN)
        inputs = self._inputs
        edit_count, ban_count, mask_count = write_adjustments(self._space, inputs, self._edits, self._bans)
        transfers.upload(inputs.rows[:count].view(np.int32), self._row_inputs)
        # An empty tensor would have a null address. So the edits have one to spare, and stand for the others.
        edits = transfers.upload(self._edits[: edit_count + 1].view(np.int32))
        bans = transfers.upload(self._bans[:ban_count].view(np.int32)) if ban_count else edits
        masks = transfers.upload(inputs.masks[:mask_count]) if mask_count else edits

        def adjust() -> None:
            sampling.adjust_logits[(count,)](
                self.logits, self._row_inputs, edits, bans, masks, self.last_tokens, **self._constants
            )

        return adjust

    def _draw(
        self,
        transfers: Transfers,
        count: int,
        record_count: int,
        top_rows: int,
        largest_k: int,
        *,
        for_prompt: bool,
    ) -> PendingRows:
        sampling.draw[(count,)](
            self.logits, self._row_inputs, self._row_outputs, self.last_tokens, **self._constants
        )
        outputs = transfers.download(self._row_outputs[: count * ROW_OUTPUT.itemsize // 4]).view(ROW_OUTPUT)
        top: tuple[Array, Array] = _NO_TOP
        if top_rows:
            chosen = transfers.upload(self._inputs.top_rows[:top_rows])
            values, ids = largest(self.logits.index_select(0, chosen), largest_k)
            top = transfers.download(values), transfers.download(ids)
        return PendingRows(self._space.rows[:count].copy(), record_count, for_prompt, outputs, top)

    def _search(
        self, transfers: Transfers, rows: slice, scores: Tensor, capacity: int, wants_logprobs: bool
    ) -> PendingSearch:
        """Find the candidates of the search in these rows, among its [beams, vocabulary] scores."""
        best, indices = scores.view(-1).topk(min(capacity, scores.numel()))
        ranked = _UNRANKED
        if wants_logprobs:
            out = indices.new_empty(len(indices) * CANDIDATE_OUTPUT.itemsize // 4, dtype=torch.int32)
            sampling.rank_candidates[(len(indices),)](
                self.logits, self._row_inputs, indices, out, rows.start, **self._constants
            )
            ranked = transfers.download(out).view(CANDIDATE_OUTPUT)
        return PendingSearch(rows, transfers.download(best), transfers.download(indices), ranked)

    def _precompile(self) -> None:
        space = self._space
        outputs = np.zeros(0, ROW_OUTPUT)
        ints = np.zeros(0, np.int32)
        scores, indices = (part.ravel() for part in _NO_TOP)
        precompile(write_rows, space, self._inputs, ints, ints, False)
        precompile(write_adjustments, space, self._inputs, self._edits, self._bans)
        precompile(read_tokens, space.table, space.rows, outputs, ints)
        precompile(read_logprobs, space, space.rows, outputs, *_NO_TOP, False)
        precompile(read_candidates, space.table, space.rows, outputs, scores, indices, _UNRANKED, 0)


def _prune_stop_ids(transfers: Transfers, scores: Tensor, stop_ids: Ints, width: int) -> Tensor:
    """A copy of [beams, vocabulary] scores, without the stop ids that are not among the best `width`."""
    best, indices = scores.view(-1).topk(min(width, scores.numel()))
    pruned = scores.index_fill(1, transfers.upload(stop_ids.astype(np.int64)), -np.inf)
    pruned.view(-1).scatter_(0, indices, best)
    return pruned
