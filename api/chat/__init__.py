"""Turns messages into a prompt, and what the model says into content, reasoning and tool calls."""
