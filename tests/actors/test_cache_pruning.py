"""The cache stays bounded, and keeps what is in use."""

import mmap
import os
import time

import numpy as np
import pytest

from ringmill.actors.executor.backends.cpu.packed_weights import PackedWeights
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.weight_files import DIGESTS_KEPT
from ringmill.shm.cache import key_of, prune, write_entry
from ringmill.shm.compiled import KERNELS_KEPT, compiled

DAY = 24 * 60 * 60


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGMILL_CACHE_DIR", str(tmp_path))
    return tmp_path


def leave(path, days_ago):
    """Make a file if there is none, and date it back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    then = time.time() - days_ago * DAY
    os.utime(path, (then, then))
    return path


def run_kernel(number):
    assert compiled(lambda: number)() == number


def test_a_new_kernel_pushes_out_those_unused_for_longest(cache):
    folder = cache / "kernels"
    run_kernel(1)
    (in_use,) = folder.iterdir()
    leave(in_use, days_ago=400)
    run_kernel(1)
    # Undo what the file system may have recorded of that read.
    os.utime(in_use, (0, in_use.stat().st_mtime))

    read_by_another_release = leave(folder / f"attend-{key_of('read')}", days_ago=400)
    os.utime(read_by_another_release, (time.time(), 0))
    old_folder = leave(folder / key_of()[:16] / "attend.nbc", days_ago=500).parent
    leave(old_folder, days_ago=500)
    others = [leave(folder / f"linear-{key_of(n)}", days_ago=1 + n / 100) for n in range(KERNELS_KEPT)]

    run_kernel(2)
    left = set(folder.iterdir())
    assert len(left) == KERNELS_KEPT
    assert left > {in_use, read_by_another_release, *others[:-3]}


def test_kernels_unused_for_a_month_go_even_if_there_are_few(cache):
    folder = cache / "kernels"
    old_folder = leave(folder / key_of()[:16] / "attend.nbc", days_ago=40).parent
    stale = {leave(old_folder, days_ago=40), leave(folder / f"linear-{key_of(1)}", days_ago=40)}
    recent = leave(folder / f"linear-{key_of(2)}", days_ago=20)
    run_kernel(1)
    assert (stale & set(folder.iterdir()), recent.exists()) == (set(), True)


def test_pruning_removes_abandoned_drafts_and_spares_what_is_not_ours(tmp_path):
    leave(tmp_path / "draft-abandoned", days_ago=1)
    notes = leave(tmp_path / "notes.txt", days_ago=400)

    def pieces():
        yield b"half"
        prune(tmp_path, keep=0)  # as another engine might, while this draft is being written
        yield b"whole"

    write_entry(tmp_path / key_of(), pieces())
    assert set(tmp_path.iterdir()) == {notes, tmp_path / key_of()}


def test_weights_are_kept_for_the_four_models_last_used(cache, tiny, monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)

    def load(packing):
        packed = PackedWeights(Checkpoint.open(tiny), packing)
        packed.allocate((4,), np.float32)
        packed.save()
        return packed.from_cache

    for packing in range(4):
        assert not load(packing)
        for entry in (cache / "weights").iterdir():
            then = entry.stat().st_mtime - DAY
            os.utime(entry, (then, then))
    assert load(0)
    for entry in (cache / "weights").iterdir():
        os.utime(entry, (0, entry.stat().st_mtime))
    being_written = leave(cache / "weights" / "draft-new", days_ago=0)
    assert not load(4)
    assert being_written.exists()
    assert [load(packing) for packing in (0, 2, 3, 4, 1)] == [True, True, True, True, False]


def test_digests_of_files_long_gone_give_way(cache, tiny):
    old = {leave(cache / "digests" / key_of(n), days_ago=1) for n in range(DIGESTS_KEPT)}
    PackedWeights(Checkpoint.open(tiny), "packing")
    left = set((cache / "digests").iterdir())
    assert len(left) == DIGESTS_KEPT
    assert len(left - old) == len(list(tiny.glob("*.safetensors")))
