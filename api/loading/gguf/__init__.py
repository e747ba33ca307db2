"""Makes a model's config and tokenizer from a GGUF header, and chooses among a repository's files."""
