"""Ending the command line on a user's mistake, with its cause and without a traceback."""

import argparse
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_fax._util.checks import UsageError

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # jsonargparse wraps what a constructor raises
            if isinstance(
                cause, UsageError | MisconfigurationException | FileNotFoundError | PermissionError
            ):
                raise SystemExit(f"Error: {_last_message(cause)}") from error
            if (
                isinstance(cause, OSError) and cause.errno in _CANNOT_WRITE
            ):  # such as a checkpoint or a log in `fit`
                raise SystemExit(
                    f"Error: Cannot write {cause.filename or 'a file'}: {cause.strerror}."
                ) from error
            cause = cause.__cause__
        raise


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. `{self.prog} --help` shows an example.\n")


def command_parser(
    name: str, description: str | None, example: str, **options: Any
) -> argparse.ArgumentParser:
    """Return the parser of a command that takes no config. Its help ends with ``example``."""
    return _CommandParser(
        prog=f"lightning-fax {name}",
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )


def _last_message(error: BaseException) -> str:
    """A loader's worker puts its whole traceback into the message."""
    return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
