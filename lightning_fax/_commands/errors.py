"""Ending the command line on a user's mistake, with its cause and without a traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import both

_MISTAKES: tuple[type, ...] = (
    UsageError,
    *both(MisconfigurationException),
    FileNotFoundError,
    PermissionError,
)
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """Turn an error that the user can fix into a ``SystemExit`` with its message."""
    try:
        yield
    except Exception as error:
        # jsonargparse wraps what a constructor raises, so the mistake may be a cause.
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, _MISTAKES):
                raise SystemExit(f"Error: {_without_traceback(cause)}") from error
            if isinstance(cause, OSError) and cause.errno in _CANNOT_WRITE:
                file = cause.filename or "a file"
                raise SystemExit(f"Error: Cannot write {file}: {cause.strerror}.") from error
            cause = cause.__cause__
        raise


def _without_traceback(error: BaseException) -> str:
    """Return the error's own message. A DataLoader's worker puts its whole traceback before it."""
    return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()


class BriefParser(LightningArgumentParser):
    """Prints jsonargparse's message without the usage text, which would list every option of the Trainer."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if self.exit_on_error:
            if re.search("subclass of Lightning(Data)?Module", message):
                message += (
                    "\nThis command line takes classes that are built on `lightning.pytorch`. With "
                    "`pytorch_lightning`, add our callbacks to its own LightningCLI, and call "
                    "`audit` and `compare` from Python."
                )
            command = self.prog.replace(" [options]", "")
            self.exit(2, f"Error: {message}\n`{command} --help` lists the options.\n")
        # This is the parser of a nested class. It raises, and the outer parser quotes its message.
        super().error(message, ex)


def refuse_repeated_keys(path: Path) -> None:
    """Raise a ``UsageError`` if a mapping in a YAML file gives a key twice, since the first would be lost silently."""

    class CheckingLoader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: str) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            lines: dict[str, int] = {}
            for key, _ in node.value:
                name = str(key.value)
                line = key.start_mark.line + 1
                if name in lines and name != "<<":  # a mapping may merge several others
                    raise UsageError(
                        f"{path} gives `{name}` twice, on lines {lines[name]} and {line}, and the "
                        "first would be lost. Join them into one."
                    )
                lines[name] = line
            return node

    if path.suffix in (".yaml", ".yml"):
        yaml.compose(path.read_bytes(), CheckingLoader)
