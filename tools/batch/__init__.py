"""`ringmill batch`: OpenAI batch files, read and written a line at a time."""
