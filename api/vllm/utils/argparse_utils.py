"""The parser that scripts give to `EngineArgs.add_cli_args`."""

import sys
from argparse import ArgumentParser
from typing import Any

from ringmill.flags import with_hyphens


class FlexibleArgumentParser(ArgumentParser):
    """It takes a flag with underscores for the one with hyphens."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        # A script's own flag may really have underscores.
        is_own = self._option_string_actions.__contains__
        words = [word if is_own(word.partition("=")[0]) else with_hyphens(word) for word in words]
        return super().parse_known_args(words, namespace)
