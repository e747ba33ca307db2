"""Reads GGUF files: the header, the names and shapes of their tensors, and each type's blocks."""
