"""Ending the command line on a user's mistake, with its cause and without a traceback."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_fax import focus, objectives, sampling, schedules
from lightning_fax._core.checks import UsageError

_UNION = "Does not validate against any of the Union subtypes"
# What jsonargparse says of each type that a value was not meant to have.
_NOISE = re.compile(
    rf"{_UNION}|Subtypes:|Errors:|Given value|Expected a <class '(NoneType|bool)'>"
    r"|Import path .* does not correspond|Problem with given class_path 'lightning_fax.cli|Type .* expects a function"
)
_SHORT_NAMES = {
    "focus": [name for name in focus.__all__ if name not in ("BatchFocus", "FocusContext")],
    "schedule": schedules.__all__,
    "sampling": sampling.__all__,
    "objective": [name for name in objectives.__all__ if name != "Objective"],
}


class BriefParser(LightningArgumentParser):
    """Leaves out the usage text, which lists every option of the Trainer."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if self.exit_on_error:
            self.exit(2, f"Error: {_causes(message)}\n`--help` lists the options.\n")
        super().error(message, ex)


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # jsonargparse wraps what a constructor raises
            if isinstance(cause, UsageError | MisconfigurationException | FileNotFoundError):
                raise SystemExit(f"Error: {_last_message(cause)}") from error
            cause = cause.__cause__
        if isinstance(error, UnicodeDecodeError) and any(
            "jsonargparse" in frame.filename for frame in traceback.extract_tb(error.__traceback__)[-3:]
        ):
            raise SystemExit(f"Error: a config file is not UTF-8 text ({error}). Save it as UTF-8.") from error
        if str(error).startswith(_UNION):  # there, it keeps only the text
            raise SystemExit(f"Error: {_causes(str(error))}") from error
        if "to NOT exist" in str(error):
            raise SystemExit(
                "Error: this folder has the config.yaml of an earlier run. Give each run its own, with "
                "`--trainer.default_root_dir`, or leave the logger on, which numbers the runs."
            ) from error
        raise


def _causes(message: str) -> str:
    if message.strip() == "Unexpected config:":
        return "The config file is empty. Give it a `model` and a `data` section."
    if _UNION not in message:
        return message
    keys = list(dict.fromkeys(re.findall(r'Parser key "(.*?)"', message)))
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    causes = list(dict.fromkeys(line for line in lines if not (_NOISE.match(line) or line.startswith("Parser key"))))
    unknown = re.search(r"Expected a dot import path string: (.*)", message)
    if unknown and f".{unknown[1]}':" in message:  # the name is known, and one of its arguments is at fault
        beside = (unknown[0], "Problem with", "Expected a <class 'str'>")
        causes = [line for line in causes if not line.startswith(beside)] or causes
    elif "Option 'class_path' is not accepted" in message:
        causes = ["Put the class's arguments under `init_args`, beside `class_path`."]
    elif unknown:
        names = _SHORT_NAMES.get(keys[1]) if len(keys) > 1 and keys[0] in ("fax", "selmix") else None
        known = f"one of {', '.join(names)}, or " if names else ""
        causes = [f"Unknown name {unknown[1]!r}. Give {known}a full import path."]
    elif re.search(r"Not a valid subclass of _(fax|selmix)\b", message):
        causes = ["Give the section's settings, or `true` for its defaults."]
    return (f"in `{'.'.join(keys)}`: " if keys else "") + "\n".join(causes) if causes else message


def _last_message(error: BaseException) -> str:
    """A loader's worker puts its whole traceback into the message."""
    return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
