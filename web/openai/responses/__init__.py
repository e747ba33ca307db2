"""OpenAI's Responses. request.py and tools.py translate a body for the chat pipeline, and reply.py back."""
