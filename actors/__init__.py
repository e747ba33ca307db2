"""The scheduler, the executor and the detokenizer, and what starts and watches them."""
