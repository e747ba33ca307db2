"""The front actor, which runs in the caller's process and owns every request until it ends."""
