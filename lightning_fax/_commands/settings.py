"""What the user wrote in config files and on the command line, before jsonargparse gives it a meaning."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, get_loader

from lightning_fax._core.checks import UsageError

_SUFFIXES = (".yaml", ".yml", ".json")
_SECTIONS = ("trainer", "model", "data", "optimizer", "lr_scheduler", "fax", "selmix")


class Settings:
    """Reads the arguments of a ``LightningCLI``, and refuses a key that a file gives twice, which YAML would drop.

    Attributes:
        given: Each top-level key with its value, in the order given. A key may have dots.
        files: What each config file holds, or None if it cannot be read. A section may be a file of its own.
        missing: The config files that are named, and are not there.
    """

    def __init__(self, arguments: Sequence[str] | Mapping[str, Any] | Namespace, subcommands: Collection[str]) -> None:
        self.given: list[tuple[str, Any]] = []
        self.files: dict[Path, Any] = {}
        self.missing: list[Path] = []
        self._subcommands = subcommands
        if isinstance(arguments, Namespace | Mapping):
            self._add(arguments.as_dict() if isinstance(arguments, Namespace) else arguments, Path())
            return
        for key, text in _options(arguments):
            if key in ("-c", "--config"):
                self._add(self._held_by(text, Path()), Path(text).parent)
            else:
                self._add({key.removeprefix("--"): _value(text)}, Path())

    def _add(self, config: Any, folder: Path) -> None:
        for key, value in config.items() if isinstance(config, Mapping) else ():
            if key in _SECTIONS and isinstance(value, str) and value.endswith(_SUFFIXES):
                value = self._held_by(value, folder)
            if key in self._subcommands:
                self._add(value, folder)
            else:
                self.given.append((str(key), value))

    def _held_by(self, text: str, folder: Path) -> Any:
        """``text`` names a file, or is itself a config."""
        if isfile(path := folder / expanduser(text)):
            return self._read(path)
        if text.endswith(_SUFFIXES) and "://" not in text:
            self.missing.append(path)
        return _value(text)

    def _read(self, path: Path) -> Any:
        self.files[path] = None
        try:
            text = path.read_text(encoding="utf-8")
            root = yaml.compose(text, yaml.SafeLoader)
        except (UnicodeDecodeError, yaml.YAMLError):
            return None  # the parser has the last word on what it can read
        _refuse_repeats(root, path, set())
        self.files[path] = {} if root is None else _value(text)
        return self.files[path]


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for argument, following in pairwise([*map(str, arguments), "--"]):
        key, equals, value = argument.partition("=")
        if (key.startswith("--") or key == "-c") and (equals or not following.startswith("--")):
            yield key, value if equals else following


def _value(text: str) -> Any:
    with suppress(yaml.YAMLError):
        return get_loader("yaml")(text)
    return text


def _refuse_repeats(node: yaml.Node | None, path: Path, visited: set[int]) -> None:
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:  # an alias is the same node again
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise UsageError(
                    f"{path} gives `{name}` twice, on lines {lines[name]} and {line}, and the first would be lost. "
                    "Join them into one."
                )
            lines[name] = line
        _refuse_repeats(child, path, visited)
