"""The command line, the inspector and the benchmarks."""
