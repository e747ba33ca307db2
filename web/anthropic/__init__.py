"""Anthropic's Messages. request.py translates a body for the chat pipeline, and reply.py translates back."""
