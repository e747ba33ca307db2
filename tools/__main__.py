"""python -m ringmill.tools is the `ringmill` command."""

from ringmill.tools.cli import main

main()
