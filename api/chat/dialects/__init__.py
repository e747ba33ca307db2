"""How each family of models spells its thoughts and its tool calls.

dialect.py says what a dialect is, and table.py lists them and picks a model's. The other files each have one
syntax for a call: how to read it, how to hold it to a schema, and how to write it.
"""
