"""Triton kernels. Arguments in capitals are fixed when one is compiled; PADDED ones are powers of two."""
