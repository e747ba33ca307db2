"""Decides which positions each step computes, and where their keys and values go."""
