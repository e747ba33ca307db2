"""From logits to tokens, logprobs and beam candidates."""
