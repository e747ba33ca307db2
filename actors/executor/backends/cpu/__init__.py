"""The default backend: compiled kernels whose results do not depend on the batch."""
