"""A snapshot as lines of text, none wider than 80 columns."""

from collections.abc import Sequence

from ringmill.shm.snapshot import Figures

_TEXT_SHOWN = 60
_MODEL_NAME_WIDTH = 44


def heading(figures: Figures) -> str:
    model = figures["model"]
    if len(model) > _MODEL_NAME_WIDTH:
        model = "…" + model[-(_MODEL_NAME_WIDTH - 1) :]
    restarts = figures["restarts"]
    noun = "restart" if restarts == 1 else "restarts"
    return f"{model} on {figures['backend']}, {restarts} {noun}"


def actor_lines(figures: Figures) -> list[str]:
    lines = [
        f"{'ACTOR':12}{'PID':>8}  {'STATE':9}{'HEARTBEAT':>10}{'BUSY':>6}"
        f"{'MEMORY':>11}{'GC RUNS':>9}{'LONGEST':>10}"
    ]
    for name, actor in figures["actors"].items():
        # A snapshot taken at an actor's death has neither of these, since there was no time to watch.
        busy = f"{actor['busy_share']:.0%}" if "busy_share" in actor else ""
        memory = f"{actor['memory_bytes'] / 2**20:,.0f} MiB" if "memory_bytes" in actor else ""
        age = duration(actor["heartbeat_age"]) if actor["pid"] else ""
        lines.append(
            f"{name:12}{actor['pid']:>8}  {actor.get('state', ''):9}{age:>10}{busy:>6}"
            f"{memory:>11}{actor['gc_collections']:>9,}{duration(actor['gc_pause_max_ms'] / 1000):>10}"
        )
    return lines


def ring_lines(figures: Figures) -> list[str]:
    """The rings, in two tables side by side."""
    cells = [
        f"{ring['name']:9}{ring['pending'] / ring['capacity']:>5.0%}"
        f"{ring['high_water'] / ring['capacity']:>12.0%}{ring['stalls']:>10,}"
        for ring in figures["rings"]
    ]
    title = f"{'RING':9}{'FILL':>5}{'HIGH WATER':>12}{'STALLS':>10}"
    half = len(cells) // 2
    return [
        f"{left}   {right}"
        for left, right in zip([title, *cells[:half]], [title, *cells[half:]], strict=True)
    ]


def memory_lines(figures: Figures) -> list[str]:
    """A line for each kind of memory that the model has. A snapshot of an earlier release has only one."""
    if figures.get("pools"):
        return []  # It keeps nothing of a text once that is done.
    kv = figures["kv"]
    counters = figures["counters"]
    hits = counters["prefix_cache_hits"] / max(1, counters["prefix_cache_queries"])
    lines = [
        f"KV blocks {kv['blocks_used']:,} used, {kv['blocks_cached']:,} cached of {kv['blocks_total']:,}; "
        f"hits {hits:.0%}; {counters['preemptions']:,} preempted"
    ]
    if kv.get("window_blocks_total"):
        lines.append(
            f"Window blocks {kv['window_blocks_used']:,} used, {kv['window_blocks_cached']:,} in snapshots "
            f"of {kv['window_blocks_total']:,}"
        )
    if kv.get("states_total"):
        lines.append(
            f"States {kv['states_used']:,} used, {kv['snapshots']:,} in snapshots of {kv['states_total']:,}"
        )
    return lines


def draft_lines(figures: Figures) -> list[str]:
    """No line if nothing has been drafted. A snapshot of an earlier release has no such counters."""
    counters = figures["counters"]
    drafted = counters.get("tokens_drafted")
    if not drafted:
        return []
    accepted = counters["tokens_accepted"]
    return [
        f"Drafted tokens {accepted:,} accepted of {drafted:,} ({accepted / drafted:.0%}); "
        f"{accepted / counters['drafts']:.1f} a draft"
    ]


def sequence_lines(figures: Figures, most: int) -> list[str]:
    """A title, and the oldest sequences, in `most` lines after it."""
    sequences = sorted(figures["sequences"], key=lambda sequence: -sequence["age"])
    shown = sequences if len(sequences) <= most else sequences[: max(0, most - 1)]
    lines = [
        f"{'SLOT':6}{'STATE':9}{'ROLE':8}{'GROUP':>5}{'PROMPT':>8}{'CACHED':>8}"
        f"{'DONE':>8}{'LENGTH':>8}{'BLOCKS':>8}{'AGE':>7}"
    ]
    for each in shown:
        group = "" if each["beam_group"] is None else each["beam_group"]
        lengths = "".join(
            f"{each[name]:>8,}" for name in ("prompt_length", "cached", "computed", "known", "blocks")
        )
        lines.append(
            f"{each['slot']:<6}{each['state']:9}{each['role']:8}{group:>5}{lengths}{duration(each['age']):>7}"
        )
        if "text" in each:
            lines.append(f"      ids  …{str(each['token_ids'][-8:])[1:-1]}")
            lines.append(f"      text …{each['text'][-_TEXT_SHOWN:]!r}")
    if len(shown) < len(sequences):
        lines.append(f"and {len(sequences) - len(shown):,} more")
    return lines


def full_report(figures: Figures, most_sequences: int = 20) -> str:
    counters = figures["counters"]
    made = "computed" if figures.get("pools") else "generated"
    totals = (
        f"{counters['steps']:,} steps, {counters[f'tokens_{made}']:,} tokens {made}; "
        f"{len(figures['sequences']):,} sequences live, {counters['requests_queued']:,} requests queued"
    )
    summary = [heading(figures), totals, *memory_lines(figures), *draft_lines(figures)]
    parts = [summary, actor_lines(figures), ring_lines(figures)]
    if figures["sequences"]:
        parts.append(sequence_lines(figures, most_sequences))
    return "\n\n".join("\n".join(part) for part in [*parts, [figures["verdict"]]])


def record_lines(records: Sequence[Figures]) -> str:
    return (
        "\n".join(" ".join(f"{name}={value!r}" for name, value in record.items()) for record in records)
        or "No records."
    )


def duration(seconds: float) -> str:
    """In at most three digits. Each threshold is where rounding would add one."""
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 36000 else f"{seconds / 3600:.0f} h"
