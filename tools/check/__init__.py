"""`ringmill check`: a backend against the reference."""
