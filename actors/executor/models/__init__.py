"""Models, each defined once over the operations that every backend supplies."""
