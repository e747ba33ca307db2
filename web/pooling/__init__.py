"""The routes of models that pool: OpenAI's embeddings, and vLLM's reranking, scoring and classifying."""
