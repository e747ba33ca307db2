"""Finds whether a model pools, and how, from its architecture and the files of sentence-transformers."""
