"""The helpers that vLLM's examples import."""
