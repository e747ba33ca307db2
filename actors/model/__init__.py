"""What a model is: its config, its checkpoint, and a decoder over operations that each backend supplies."""
