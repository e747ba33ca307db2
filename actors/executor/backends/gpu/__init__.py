"""The `triton` backend: torch matmuls, Triton kernels and CUDA graphs."""
