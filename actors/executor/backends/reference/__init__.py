"""The `torch` backend: every operation in plain torch, written to be read and to test the others against."""
