"""From the texts that a caller wants embedded, reranked or classified, to a checked request."""
