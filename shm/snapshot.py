"""Reads an engine's figures out of its segment, by the header's names and with numpy alone.

The engine does not stop for this. So each reader copies first and then looks at the cursors again, and
keeps only what cannot have been written to in between.
"""

import time
from typing import Any

import numpy as np

from ringmill.shm.arrays import Array
from ringmill.shm.counters import ACTORS, FLIGHT_STEPS, LATENCIES, LATENCY_BOUNDS, POOLS, SPANS, labelled
from ringmill.shm.layout import (
    CALLED,
    CLAIMED,
    HIGH_WATER,
    READ,
    RINGS,
    STALLED,
    STALLS,
    STEPS_IN_FLIGHT,
    WRITTEN,
)
from ringmill.shm.segment import PUBLISHED_NAMES, Segment
from ringmill.shm.table import State, Table, Vocabulary
from ringmill.shm.traits import Role

Figures = dict[str, Any]

# Fields of records that tell of what users wrote or were given.
PRIVATE_FIELDS = ("token", "token_ids", "text", "ids", "values", "message")
# Snapshot format 1 has "stem" for a shared prefill.
_ROLE_NAMES = {Role.SAMPLE: "sample", Role.SHARED_PREFILL: "stem", Role.BEAM: "beam", Role.POOLED: "pooled"}
_POOL_PARTS = ("total", "used", "cached")


def snapshot(segment: Segment, *, show_tokens: bool = False) -> Figures:
    totals = labelled(segment.arrays["counters.totals"].copy()[0])
    rows = segment.arrays["counters.actors"].copy()
    actors = {name: labelled(row) for name, row in zip(ACTORS, rows, strict=True)}
    for actor in actors.values():
        actor["heartbeat_age"] = time.monotonic() - actor.pop("heartbeat")
        del actor["spans"]
    # An engine of an earlier release has neither window blocks nor states.
    usage = {f"{pool}_{part}": totals.pop(f"{pool}_{part}", 0) for pool in POOLS for part in _POOL_PARTS}
    usage["snapshots"] = usage.pop("states_cached")
    counts = segment.arrays["counters.latencies"][: len(LATENCIES), :-1].astype(np.int64)
    return {
        "model": segment.facts["model_name"],
        "backend": segment.facts["backend"],
        "pools": bool(segment.facts.get("model", {}).get("pooler")),
        "restarts": totals.pop("restarts"),
        "actors": actors,
        "counters": totals,
        "kv": usage | {"block_size": segment.facts["block_size"]},
        "latency": {"bounds": LATENCY_BOUNDS, **dict(zip(LATENCIES, counts.tolist(), strict=True))},
        "rings": ring_figures(segment),
        "sequences": _live_sequences(segment, show_tokens),
    }


def ring_figures(segment: Segment) -> list[Figures]:
    rings = []
    for name, ring in RINGS.items():
        cursors = segment.arrays[f"ring.{name}.cursors"]
        capacity = len(segment.arrays[f"ring.{name}.records"])
        called = int(cursors[CALLED])
        read = int(cursors[READ])  # after `called` and before `written`, so that neither is overstated
        written = int(cursors[WRITTEN])
        rings.append(
            {
                "name": name,
                "writer": ring.writer,
                "reader": ring.reader,
                "capacity": capacity,
                "written": written,
                "pending": min(written - read, capacity),
                "high_water": int(cursors[HIGH_WATER]),
                "stalls": int(cursors[STALLS]),
                "stalled": bool(cursors[STALLED]) and written - read >= capacity,
                "reader_called": called > read,
            }
        )
    return rings


def last_records(segment: Segment, ring: str, most: int) -> tuple[int, Array]:
    """The position of the first of a ring's last records, and a copy of them, read or not."""
    records = segment.arrays[f"ring.{ring}.records"]
    cursors = segment.arrays[f"ring.{ring}.cursors"]
    end = int(cursors[WRITTEN])
    first = max(0, end - min(most, len(records)))
    copied = records[np.arange(first, end) % len(records)]
    intact = min(max(first, int(cursors[CLAIMED]) - len(records)), end)
    return intact, copied[intact - first :]


def ring_tail(segment: Segment, ring: str, most: int, *, show_tokens: bool) -> list[Figures]:
    first, records = last_records(segment, ring, most)
    names = [
        name
        for name in records.dtype.names or ()
        if name != "spare" and (show_tokens or name not in PRIVATE_FIELDS)
    ]
    return [
        {"record": position} | {PUBLISHED_NAMES.get(name, name): _plain(record, name) for name in names}
        for position, record in enumerate(records, first)
    ]


def recent_steps(segment: Segment) -> Array:
    """FLIGHT records, oldest first."""
    totals = segment.arrays["counters.totals"]
    last = int(totals["steps"][0])
    flight = segment.arrays["counters.flight"].copy()
    first = max(1, int(totals["steps"][0]) + STEPS_IN_FLIGHT + 1 - FLIGHT_STEPS)
    return flight[np.arange(first, last + 1) % FLIGHT_STEPS]


def flight_recorder(segment: Segment) -> Figures:
    """The last steps, and each actor's last spans of work, waiting and garbage collection."""
    counts = segment.arrays["counters.actors"]["spans"]
    spans = {}
    for number, name in enumerate(ACTORS):
        end = int(counts[number])
        copied = segment.arrays["counters.spans"][number].copy()
        first_intact = max(0, int(counts[number]) + 1 - SPANS)
        spans[name] = copied[np.arange(first_intact, end) % SPANS].tolist()
    return {"steps": [labelled(step) for step in recent_steps(segment)], "spans": spans}


def _plain(record: np.void, name: str) -> Any:
    if name in ("text", "message"):
        data = record[name][: record["size"]].tobytes() if name == "text" else record[name]
        return data.decode(errors="backslashreplace")
    return [f"{value:.4g}" for value in record[name]] if name == "values" else record[name].tolist()


def _live_sequences(segment: Segment, show_tokens: bool) -> list[Figures]:
    table = Table.view(segment)
    slots = np.flatnonzero(table.state.copy())
    tickets = table.settings["ticket"][slots]
    states = table.state[slots]
    settings = table.settings[slots]
    columns = {
        "slot": slots,
        "prompt_length": settings["prompt_length"],
        **{name: getattr(table, name)[slots] for name in ("cached", "computed", "known")},
        "blocks": table.held[slots],
        "window_blocks": table.window_end[slots] - table.window_start[slots],
        "age": time.monotonic() - settings["arrived_at"],
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    sequences = [dict(zip(columns, row, strict=True)) for row in rows]
    groups = table.arena[settings["beam_slots"][:, 0]].tolist()
    for sequence, state, role, group in zip(
        sequences, states.tolist(), settings["role"].tolist(), groups, strict=True
    ):
        sequence |= {"state": State(state).name.lower(), "role": _ROLE_NAMES[role]}
        sequence["beam_group"] = group if role == Role.BEAM else None
        if show_tokens:
            sequence |= _tokens(segment, table.tokens[sequence["slot"], : sequence["known"]].tolist())
    # The front changes a row only while its slot is free, and gives it a new ticket then.
    intact = (
        (states != State.FREE)
        & (table.state[slots] != State.FREE)
        & (table.settings["ticket"][slots] == tickets)
    )
    return [sequence for sequence, keep in zip(sequences, intact, strict=True) if keep]


def _tokens(segment: Segment, ids: list[int]) -> Figures:
    offsets, text, _ = Vocabulary.view(segment)
    data = b"".join(text[offsets[token] : offsets[token + 1]].tobytes() for token in ids)
    return {"token_ids": ids, "text": data.decode(errors="replace")}
