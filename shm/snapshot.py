"""Reads an engine's figures out of its segment, by the header's names and with numpy alone."""

import time
from typing import Any

import numpy as np

from ringmill.shm.counters import ACTORS, labelled
from ringmill.shm.layout import HIGH_WATER, READ, STALLS, WRITTEN
from ringmill.shm.segment import Segment
from ringmill.shm.table import Role, State, Table


def snapshot(segment: Segment) -> dict[str, Any]:
    totals = labelled(segment.arrays["counters.totals"].copy()[0])
    actors = {
        name: labelled(row)
        for name, row in zip(ACTORS, segment.arrays["counters.actors"].copy(), strict=True)
    }
    for actor in actors.values():
        actor["heartbeat_age"] = time.monotonic() - actor.pop("heartbeat")
    kv = {name: totals.pop(name) for name in ("blocks_total", "blocks_used", "blocks_cached")}
    return {
        "model": segment.facts["model_name"],
        "backend": segment.facts["backend"],
        "restarts": totals.pop("restarts"),
        "actors": actors,
        "counters": totals,
        "kv": kv | {"block_size": segment.facts["block_size"]},
        "rings": ring_figures(segment),
        "sequences": _live_sequences(Table.view(segment)),
    }


def ring_figures(segment: Segment) -> list[dict[str, Any]]:
    rings = []
    for name in [name.split(".")[1] for name in segment.arrays if name.endswith(".cursors")]:
        cursors, capacity = (
            segment.arrays[f"ring.{name}.cursors"],
            len(segment.arrays[f"ring.{name}.records"]),
        )
        read = int(cursors[READ])  # first, so that it is never ahead of `written`
        written = int(cursors[WRITTEN])
        figures = {
            "name": name,
            "capacity": capacity,
            "written": written,
            "pending": min(written - read, capacity),
        }
        rings.append(figures | {"high_water": int(cursors[HIGH_WATER]), "stalls": int(cursors[STALLS])})
    return rings


def _live_sequences(table: Table) -> list[dict[str, Any]]:
    sequences = []
    for slot in np.flatnonzero(table.state.copy()):
        ticket = table.settings["ticket"][slot]
        settings, state = table.settings[slot], State(table.state[slot])
        sequence = {
            "slot": int(slot),
            "state": state.name.lower(),
            "role": Role(settings["role"]).name.lower(),
            "prompt_length": int(settings["prompt_length"]),
            **{name: int(getattr(table, name)[slot]) for name in ("cached", "computed", "known")},
            "blocks": int(table.held[slot]),
            "age": time.monotonic() - float(settings["arrived_at"]),
        }
        if state != State.FREE and table.settings["ticket"][slot] == ticket:  # not given to another meanwhile
            sequences.append(sequence)
    return sequences
