"""Runs the model and picks the next tokens."""
