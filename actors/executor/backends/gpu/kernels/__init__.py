"""Triton kernels.

Arguments in capitals are fixed when a kernel is compiled. A PADDED size has been rounded up to a power of
two, and CHUNK is how many values a program handles at a time.
"""
