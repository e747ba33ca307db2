"""Shared memory: the segment, and the rings, table and counters that live in it."""
