"""The parts of the triton backend that need neither a GPU nor Triton's interpreter."""

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ringmill.actors.executor.backends.gpu.device_plan import (
    MOST_SPLITS,
    TILE_WORDS,
    DevicePlan,
    Paging,
    Tiling,
    write_device_plan,
)
from ringmill.actors.executor.backends.gpu.largest import largest
from ringmill.actors.executor.batch import Batch, fill
from ringmill.shm.records import PLAN
from ringmill.shm.table import Table
from support.triton_backend import config_of

TILING = Tiling(entries=16, least_keys=64, extra_tiles=99, both_ways=False)
CONTEXT = 40_000
STARTS_AND_COUNTS = st.tuples(st.integers(0, CONTEXT - 40), st.just(1) | st.integers(1, 40))


def test_tiles_cover_each_entry_once_and_no_long_context_is_left_whole(tiny):
    config = replace(
        config_of(tiny, device="cpu"), max_model_len=CONTEXT, max_num_seqs=64, max_num_batched_tokens=4096
    )
    table = Table.private(config.slots, CONTEXT, config.block_size)
    batch = Batch.create(config, table)

    @settings(max_examples=50)
    @given(st.lists(STARTS_AND_COUNTS, min_size=1, max_size=64))
    @example([(30_000, 1)] + [(100, 1)] * 63)
    @example([(30_000, 1)] * 64)
    def check(rows):
        plan = np.zeros(len(rows), PLAN)
        plan["slot"] = range(len(rows))
        plan["start"], plan["count"] = np.transpose(rows)
        plan["copy_from"] = plan["copy_window_from"] = -1
        fill(batch, plan, table.tokens, config.block_size)
        size = int(batch.size[0])
        sizes = DevicePlan.sizes(config, TILING, size)
        out = DevicePlan.view(np.zeros(sum(sizes), np.int32), sizes)
        paging = Paging(config.block_size, has_blocks=True, has_window_blocks=False)
        write_device_plan(out, batch, np.full(config.slots, -1, np.int32), size, TILING, paging)

        decodes = out.decode_tiles[: TILE_WORDS * out.decode_count[0]].reshape(
            out.decode_count[0], TILE_WORDS
        )
        prefills = out.prefill_tiles[: TILE_WORDS * out.prefill_count[0]].reshape(-1, TILE_WORDS)
        covered = sorted(
            (first + offset, start + offset)
            for first, count, start, *_, split, _ in [*decodes, *prefills]
            for offset in range(count)
            if split == 0
        )
        assert covered == list(enumerate(batch.positions[:size]))
        *_, split, splits = decodes.T
        assert out.merges[out.merges >= 0].tolist() == np.flatnonzero((split == 0) & (splits > 1)).tolist()
        decoded_keys = sum(start + 1 for start, count in rows if count == 1)
        fair_share = max(TILING.least_keys, decoded_keys / TILING.extra_tiles + 1)
        for _, _, start, *_, splits in decodes:
            assert (start + 1) / splits <= fair_share or splits == MOST_SPLITS

    check()


@settings(max_examples=50)
@given(st.integers(1, 9000), st.integers(1, 30), st.sampled_from([0, 0.9, 0.999]), st.integers(0, 99))
@example(8191, 20, 0, 0)
def test_largest_equals_topk_with_ties_and_masks(width, k, masked_share, seed):
    random = np.random.default_rng(seed)
    rows = torch.tensor(random.standard_normal((3, width)).round(2), dtype=torch.float32)
    rows[torch.tensor(random.random((3, width)) < masked_share)] = -np.inf
    rows[0, -1] = 9  # It may lie past the last whole group.
    k = min(k, width)
    values, columns = largest(rows, k)
    assert torch.equal(values, rows.topk(k).values)
    assert torch.equal(rows.gather(1, columns), values)
    assert all(len(set(row)) == k for row in columns.tolist())
