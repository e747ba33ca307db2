"""The one chat pipeline, under every protocol, batch files, the Python APIs and the terminal.

    messages, tools ─▶ prompt, grammar ─▶ engine ─▶ parser ─▶ parts (text, thought, call, arguments)

1. pipeline.py runs the steps before the engine, and is the place to start reading.
2. messages.py and tools.py check what the caller gave.
3. abilities.py finds out what the model's template can show, and fitting.py rewrites the rest so that it can.
4. template.py renders the prompt.
5. grammar.py holds the reply to the tools and to any structured output.
6. parser.py splits the reply into the parts of parts.py, which a protocol translates.

dialects/ says how each family spells its thoughts and calls. Steps 3, 5 and 6 all follow it.
"""
