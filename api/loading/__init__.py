"""Reads a model: its files, config, tokenizer and new weights. Sizes the engine to the machine."""
