"""Where snapshots of recurrent states are taken, which the scheduler and the executor must agree on."""

from ringmill.shm.arrays import Record
from ringmill.shm.compiled import helper
from ringmill.shm.records import AT_LAST_BLOCK_END

# The next turn may rewrite this many of a prompt's last tokens, and still find the snapshot before them.
_REWRITTEN = 16


@helper
def prompt_snapshot_point(settings: Record, block_size: int) -> int:
    """The position near a prompt's end from which the next turn of a chat can go on."""
    blocks = (settings.prompt_length - _REWRITTEN) // block_size
    if settings.prompt_logprobs >= 0:
        blocks -= 1  # The next turn will want them too, and so starts a position before its last hit ends.
    return int(blocks * block_size)


@helper
def snapshot_position(row: Record, end: int, block_size: int) -> int:
    """Where a PLAN row that ends at `end` takes its snapshot. It takes none unless that is past its start."""
    return end // block_size * block_size if row.snapshot_at == AT_LAST_BLOCK_END else int(row.snapshot_at)
