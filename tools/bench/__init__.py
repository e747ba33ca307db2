"""Benchmarks: fixed workloads, and contenders that run them in turns."""
