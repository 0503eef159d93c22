"""Describing a command and its options, for its parser and its help."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn


class Option:
    """An option or a positional argument. ``settings`` are the keyword arguments of ``add_argument``."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags = flags
        self.settings = settings


@dataclass(frozen=True)
class Command:
    """A subcommand of `lightning-fax`. Its help shows the description, the options and then the example."""

    name: str
    description: str | None
    example: str
    options: Sequence[Option]

    @property
    def prog(self) -> str:
        return f"lightning-fax {self.name}"

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse the arguments of a command that takes no config."""
        parser = self._empty_parser()
        for option in self.options:
            parser.add_argument(*option.flags, **option.settings)
        return parser.parse_args(arguments)

    def exit_with_help(self) -> NoReturn:
        """Print the help of a command that takes a config.

        Lightning's own help would bury the command's options under some hundred of the Trainer's.
        """
        parser = self._empty_parser(usage="%(prog)s --config FILE [options] [overrides]")
        parser.add_argument(
            "-c", "--config", metavar="FILE", help="The config that the model was trained with."
        )
        for option in self.options:
            settings = option.settings
            parser.add_argument(*option.flags, metavar=settings["metavar"], help=settings["help"])
        parser.print_help()
        print(
            "\nOverrides, such as `--data.batch_size 64`, are those of `lightning-fax fit --help`."
        )
        parser.exit()

    def _empty_parser(self, usage: str | None = None) -> argparse.ArgumentParser:
        return _Parser(
            prog=self.prog,
            usage=usage,
            description=self.description,
            epilog=f"example:\n  {self.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. `{self.prog} --help` shows an example.\n")
