"""Sees inside an engine through its segment. It imports `shm` alone, and neither torch nor numba."""
