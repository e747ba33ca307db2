"""Turns a caller's arguments into a checked request, or refuses them."""
