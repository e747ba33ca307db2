"""The parser that scripts give to `EngineArgs.add_cli_args`."""

from argparse import ArgumentParser as FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
