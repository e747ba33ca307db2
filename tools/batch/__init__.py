"""`ringmill batch`: OpenAI batch files, read and written a line at a time.

Each line of the input gives one row of the output. command.py is the place to start reading.
"""
