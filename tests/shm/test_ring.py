import os
import subprocess
import sys
from collections import deque

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from ringmill.shm.doorbell import Doorbell
from ringmill.shm.layout import ring_specs
from ringmill.shm.records import PLAN, record
from ringmill.shm.ring import Observer, Reader, Writer
from ringmill.shm.segment import ArraySpec, Segment, SegmentError
from ringmill.shm.snapshot import last_records
from ringmill.shm.table import SETTINGS

ITEM = record(number="i8", payload=("u4", (29,)), checksum="u4")


def items(first, count):
    made = np.zeros(count, ITEM)
    made["number"] = np.arange(first, first + count)
    made["payload"] = (made["number"][:, None] + 1) * 2654435761 * np.arange(1, 30) % 2**32
    made["checksum"] = np.bitwise_xor.reduce(made["payload"], axis=1)
    return made


def ends(segment, bells):
    parts = segment.arrays["ring.test.records"], segment.arrays["ring.test.cursors"], *bells
    return Writer(*parts), Reader(*parts)


@pytest.fixture(scope="module")
def bells():
    made = Doorbell.create(), Doorbell.create()
    yield made
    for bell in made:
        bell.close()


@given(
    capacity=st.sampled_from([1, 2, 8]),
    start=st.sampled_from([0, 2**32 - 3, 2**62]),
    moves=st.lists(st.tuples(st.sampled_from(["send", "claim", "receive", "peek"]), st.integers(0, 11))),
)
def test_a_ring_is_a_bounded_queue(bells, capacity, start, moves):
    segment = Segment.create(ring_specs("test", ITEM, capacity), {})
    segment.close()
    segment.arrays["ring.test.cursors"][[0, 16]] = start
    (writer, reader) = ends(segment, bells)
    queue = deque()
    sent = 0
    for move, count in moves:
        room = capacity - len(queue)
        if move == "send":
            done = writer.send_nowait(items(sent, count))
            assert done == min(count, room)
        elif move == "claim":
            claimed = writer.claim(count)
            done = len(claimed)
            assert min(count, room, 1) <= done <= min(count, room)
            claimed[:] = items(sent, done)
            assert reader.pending() == len(queue)
            writer.commit(done)
        else:
            got = reader.receive_nowait(count) if move == "receive" else reader.peek()[:count].copy()
            assert len(got) >= min(count, len(queue), count if move == "receive" else 1)
            assert got["number"].tolist() == [queue.popleft() for _ in got]
            reader.release(len(got) if move == "peek" else 0)
            done = 0
        queue.extend(range(sent, sent + done))
        sent += done
        assert reader.pending() == len(queue)


@pytest.mark.parametrize(("capacity", "total"), [(1, 3_000), (256, 300_000)])
async def test_no_record_is_torn_or_lost_between_two_processes(bells, capacity, total):
    segment = Segment.create(ring_specs("test", ITEM, capacity), {})
    descriptors = [segment.descriptor, *bells[0], *bells[1]]
    with subprocess.Popen(
        [sys.executable, __file__, str(total), *map(str, descriptors)], pass_fds=descriptors
    ):
        reader = ends(segment, bells)[1]
        seen = 0
        with trio.fail_after(120):
            while seen < total:
                got = reader.peek()
                if not len(got):
                    await bells[1].wait()
                assert (np.bitwise_xor.reduce(got["payload"], axis=1) == got["checksum"]).all()
                assert got.tobytes() == items(seen, len(got)).tobytes()
                seen += len(got)
                reader.release(len(got))
    segment.close()


def test_an_inspector_never_sees_a_torn_record(bells):
    segment = Segment.create(ring_specs("test", ITEM, 1024), {})
    total = 3_000_000
    inspector = Segment(segment.descriptor, writable=False)
    seen = 0
    descriptors = [segment.descriptor, *bells[0], *bells[1]]
    with subprocess.Popen(
        [sys.executable, __file__, str(-total), *map(str, descriptors)], pass_fds=descriptors
    ) as racer:
        while racer.poll() is None:
            first, records = last_records(inspector, "test", 1024)
            assert records.tobytes() == items(first, len(records)).tobytes()
            seen += len(records)
    segment.close()
    assert (racer.returncode, seen > 10_000) == (0, True)


async def test_an_observer_waits_for_what_was_written_when_it_asked(bells):
    segment = Segment.create(ring_specs("test", ITEM, 8), {})
    segment.close()
    writer, reader = ends(segment, bells)
    observer = Observer(segment.arrays["ring.test.records"], segment.arrays["ring.test.cursors"], *bells)
    bells[1].block(0)  # Earlier tests may have rung it.
    writer.send_nowait(items(0, 3), wake=False)
    read_when_it_returned = []

    async def observe():
        await observer.wait_until_read()
        read_when_it_returned.append(5 - reader.pending())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(observe)
        await bells[1].wait()
        writer.send_nowait(items(3, 2), wake=False)
        reader.release(2)
        await trio.sleep(0.02)
        reader.release(1)
    assert read_when_it_returned == [3]


def test_the_header_has_the_field_names_that_other_releases_look_for():
    segment = Segment.create({"settings": ArraySpec(SETTINGS, (1,)), "plan": ArraySpec(PLAN, (1,))}, {})
    header = os.pread(segment.descriptor, 4096, 0)
    segment.close()
    assert all(b'["%b", ' % name in header for name in (b"lanes", b"scores", b"recalls", b"role", b"ticket"))
    assert (segment.arrays["settings"].dtype, segment.arrays["plan"].dtype) == (SETTINGS, PLAN)


def test_a_reader_needs_only_the_header_and_outlives_the_owner():
    segment = Segment.create({"a": ArraySpec(ITEM, (3,)), "b": ArraySpec("f4", (2, 5))}, {"model": "m"})
    segment.arrays["a"][:] = items(7, 3)
    segment.arrays["b"][1, 4] = 1.5
    seen = Segment(segment.descriptor, writable=False)
    segment.close()
    assert seen.facts == {"model": "m"}
    assert seen.arrays["a"].tobytes() == items(7, 3).tobytes()
    assert seen.arrays["b"].tolist() == [[0] * 5, [0, 0, 0, 0, 1.5]]
    assert not seen.arrays["a"].flags.writeable


@pytest.mark.parametrize(("version", "message"), [(0, "still creating"), (99, "layout version 99")])
def test_an_unfinished_or_unknown_layout_is_refused(version, message):
    segment = Segment.create({"a": ArraySpec("i4", (1,))}, {})
    os.pwrite(segment.descriptor, bytes([version]), 8)
    with pytest.raises(SegmentError, match=message):
        Segment(segment.descriptor)
    segment.close()


async def produce(total, descriptor, *pipes):
    """With a negative total, it is its own reader too, and so never waits."""
    writer, reader = ends(Segment(descriptor), (Doorbell(*pipes[:2]), Doorbell(*pipes[2:])))
    sent = 0
    random = np.random.default_rng(0)
    while sent < abs(total):
        count = min(abs(total) - sent, int(random.integers(1, 700)))
        await writer.send(items(sent, count))
        if total < 0:
            reader.release(count)
        sent += count


if __name__ == "__main__":
    trio.run(produce, *map(int, sys.argv[1:]))
