"""Launches the sampling of a step's rows, and keeps what is needed to read it when it arrives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ringmill.actors.config import MAX_BEAM_WIDTH, MAX_CANDIDATES_PER_BEAM, EngineConfig
from ringmill.actors.executor.backends.gpu import outcomes
from ringmill.actors.executor.backends.gpu.cuda import Courier
from ringmill.actors.executor.backends.gpu.kernels import sampling
from ringmill.actors.executor.backends.gpu.orders import ORDER, OUTCOME, Orders, write_orders, write_shaping
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks
from ringmill.actors.executor.processors import Processors
from ringmill.actors.executor.sampling.rows import list_groups, list_rows
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import precompile
from ringmill.shm.records import FAILED
from ringmill.shm.table import CANDIDATE_WORDS

_SPAN, _WARPS = 4096, 16
_NO_TOP = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int64)
_UNRANKED = np.zeros(0, np.int32)


@dataclass
class Drawing:
    """Rows of logits on their way through the device. The arrays are good once their courier has arrived."""

    rows: Array
    reports: int
    scoring: bool
    outcomes: Array
    top: tuple[Array, Array]
    searches: list[tuple[slice, Array, Array, Array]] = field(default_factory=list)


class DeviceSampler:
    def __init__(
        self, config: EngineConfig, batch: Batch, space: Workspace, ids: Ints, fill_masks: FillMasks
    ) -> None:
        """`ids` are the parcel's, on the host."""
        self._config = config
        self._batch = batch
        self._space = space
        self._ids = ids
        self._fill_masks = fill_masks
        self._size, rows, device = config.model.vocab_size, len(space.rows), config.device
        self._fixed = {"V": self._size, "SPAN": min(_SPAN, next_power_of_2(self._size)), "num_warps": _WARPS}
        # The model's logits, and after them the same rows shaped.
        self.logits = torch.empty(rows + config.max_num_seqs, self._size, device=device)
        self.newest = torch.zeros(config.slots, dtype=torch.int32, device=device)
        self._shaped = self.logits[rows:]
        self._sent, self._outcomes = (
            torch.zeros(rows * kind.itemsize // 4, dtype=torch.int32, device=device)
            for kind in (ORDER, OUTCOME)
        )
        self._orders, self._words = Orders.create(config, space), np.zeros(1, np.int32)
        self._processors = Processors(config, space, self._shaped)
        self._compile()

    def score(self, courier: Courier, entries: Ints) -> Drawing:
        reports, _ = list_rows(self._space, self._batch, entries, True)
        listed, most, _, _ = write_orders(self._space, self._orders, self._ids, entries, True)
        courier.upload(self._orders.rows[: len(entries)].view(np.int32), self._sent)
        return self._draw(courier, len(entries), reports, listed, most, scoring=True)

    def sample(
        self,
        courier: Courier,
        plan: Array,
        entries: Ints,
        catch_up: Callable[[], None],
        failures: dict[int, str],
    ) -> Drawing:
        """`catch_up` waits until the table has every earlier token."""
        space, count = self._space, len(entries)
        reports, shaped = list_rows(space, self._batch, entries, False)
        listed, most, words, impatient = write_orders(space, self._orders, self._ids, entries, False)
        if shaped:
            if impatient:
                catch_up()
            failed = self._fill_masks(plan)
            shape = self._send_shaping(courier, count, words)
            shape()
            for row, message in (failed | self._processors.apply(start_over=shape)).items():
                space.rows["token"][row], failures[int(space.rows["slot"][row])] = FAILED, message
        else:
            courier.upload(self._orders.rows[:count].view(np.int32), self._sent)
        drawing = self._draw(courier, count, reports, listed, most, scoring=False)
        list_groups(space, plan)
        for first, width in space.groups[: space.group_count[0]].tolist():
            settings = space.table.settings[space.rows["slot"][first]]
            room = int(np.ptp(settings["candidates"])) // CANDIDATE_WORDS
            drawing.searches.append(
                self._search(courier, first, width, room, ranked=settings["logprobs"] >= 0)
            )
        return drawing

    def read(self, drawing: Drawing) -> Array:
        """Hand the searches their candidates, and return the rows' LOGPROBS records."""
        space, rows, found = self._space, drawing.rows, drawing.outcomes
        for group, *candidates in drawing.searches:
            outcomes.write_candidates(space.table, rows[group], found[group], *candidates, self._size)  # type: ignore[call-arg, arg-type]
        outcomes.write_reports(space, rows, found, *drawing.top, drawing.scoring, self._size)
        return np.asarray(space.reports[: drawing.reports])

    def rehearse(self, courier: Courier) -> None:
        """Launch every kernel at its largest, on rows that ask for nothing."""
        rows, config = self._orders.rows, self._config
        rows[:] = 0
        rows["shaped"] = rows["reported"] = self._orders.listed[:] = np.arange(len(rows))
        self.logits.zero_()
        sent = courier.upload(rows.view(np.int32), self._sent)
        sampling.shape[(1,)](self.logits, sent, sent, sent, self.newest, **self._fixed)
        self._draw(courier, len(rows), 0, len(rows), config.max_logprobs, scoring=True)
        width = min(MAX_BEAM_WIDTH, config.max_num_seqs)
        self._search(courier, 0, width, width * MAX_CANDIDATES_PER_BEAM, ranked=True)

    def _send_shaping(self, courier: Courier, count: int, most_words: int) -> Callable[[], None]:
        if len(self._words) <= most_words:
            self._words = np.zeros(2 * most_words, np.int32)
        used, masked = write_shaping(self._space, self._orders, self._words, self._words.view(np.float32))
        courier.upload(self._orders.rows[:count].view(np.int32), self._sent)
        # Neither may be empty, which would make its address null.
        words = courier.upload(self._words[: used + 1])
        masks = courier.upload(self._orders.masks[:masked]) if masked else words

        def shape() -> None:
            sampling.shape[(count,)](self.logits, self._sent, words, masks, self.newest, **self._fixed)

        return shape

    def _draw(
        self, courier: Courier, count: int, reports: int, listed: int, most: int, *, scoring: bool
    ) -> Drawing:
        sampling.draw[(count,)](self.logits, self._sent, self._outcomes, self.newest, **self._fixed)
        found = courier.download(self._outcomes[: count * OUTCOME.itemsize // 4]).view(OUTCOME)
        top: tuple[Array, Array] = _NO_TOP
        if listed:
            values, ids = self.logits.index_select(0, courier.upload(self._orders.listed[:listed])).topk(most)
            top = courier.download(values), courier.download(ids)
        return Drawing(self._space.rows[:count].copy(), reports, scoring, found, top)

    def _search(
        self, courier: Courier, first: int, width: int, room: int, *, ranked: bool
    ) -> tuple[slice, Array, Array, Array]:
        scores, picks = self._shaped[first : first + width].view(-1).topk(min(room, width * self._size))
        ranks = _UNRANKED
        if ranked:
            out: Tensor = picks.new_empty(2 * len(picks), dtype=torch.int32)
            sampling.rank_candidates[(len(picks),)](self.logits, self._sent, picks, out, first, **self._fixed)
            ranks = courier.download(out)
        return slice(first, first + width), courier.download(scores), courier.download(picks), ranks

    def _compile(self) -> None:
        space, found, words = self._space, np.zeros(0, OUTCOME), self._words
        precompile(write_orders, space, self._orders, words, words, False)
        precompile(write_shaping, space, self._orders, words, words.view(np.float32))
        precompile(outcomes.note_tokens, space.table, space.rows, found, words)
        precompile(outcomes.write_reports, space, space.rows, found, *_NO_TOP, False, 0)
        precompile(
            outcomes.write_candidates,
            space.table,
            space.rows,
            found,
            *(part.ravel() for part in _NO_TOP),
            words,
            0,
        )
