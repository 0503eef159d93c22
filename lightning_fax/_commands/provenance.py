"""Where the data of `report` and `compare` came from, and how it differs from the checkpoint's."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule

_OF_LOADERS = re.compile(r"batch_size|workers|pin_memory|prefetch")  # they choose no samples


def paths_among(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that name a file or a folder, by the last part of their keys."""
    texts = {
        key: os.fspath(value)
        for key, value in settings.items()
        if isinstance(value, str | os.PathLike)
    }
    return {
        key.rpartition(".")[2]: text
        for key, text in texts.items()
        if os.path.exists(os.path.expanduser(text))
    }


def changed_settings(checkpoint: Mapping[str, Any], data: LightningDataModule) -> list[str]:
    """Only numbers are quoted: the page goes to others, and a text may be an address with a password."""
    stored, changes = checkpoint.get(data.CHECKPOINT_HYPER_PARAMS_KEY, {}), []
    for name, now in data.hparams.items():
        then = stored.get(name, now)
        if (
            not name.startswith("_")
            and not _OF_LOADERS.search(name)
            and _comparable(then) != _comparable(now)
        ):
            are_numbers = all(isinstance(value, int | float | None) for value in (then, now))
            changes.append(
                f"`{name}` was {then} and is {now}" if are_numbers else f"`{name}` differs"
            )
    return changes


def _comparable(value: Any) -> Any:
    """A config gives a list for a tuple, and a text for a path. An object's address means nothing."""
    return json.loads(
        json.dumps(value, skipkeys=True, default=lambda part: re.sub(r" at 0x\w+", "", str(part)))
    )
