"""Turns token ids into bytes, and says how many of them are safe to show."""
