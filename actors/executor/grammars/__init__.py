"""Runs llguidance, in processes of its own.

A caller's grammar can make llguidance overflow its stack, take all memory or never return. It can do so at
any token, so no trial beforehand proves a grammar safe, and only a process can be stopped in such a call.

    executor ── launcher ─┬─ a grammar's keeper ── its follower
                          └─ a grammar's keeper ── its follower

The launcher (`__main__.py`) starts with the first grammar, and holds the vocabulary (`tokenizers.py`). It
forks a keeper (`keeper.py`) for each grammar, which compiles it (`building.py`). The keeper forks a follower
(`follower.py`) to compute masks, and another whenever one is lost, so a request that kills a follower costs
the others no compiling. A chat reply's grammar is several that `reply_matcher.py` follows side by side.

`processes.py`, `compiler.py` and `budget.py` are the executor's side. `messages.py` is what they all say.
"""
