"""vLLM's way of choosing adapters."""
