"""One-line messages for mistakes in a config.

jsonargparse reports every type that a value might have had, at every level. The line that it indents most is the
attempt that got furthest, and the lines that this one is nested in name the setting.
"""

import argparse
import difflib
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lightning_fax._util.checks import UsageError

_SHORT_NAME_MODULES = (
    *(
        f"lightning_fax.{name}"
        for name in ("focus", "objectives", "recipes", "sampling", "schedules")
    ),
    *(f"lightning.pytorch.{name}" for name in ("callbacks", "loggers")),
)
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "Sequence": "a list",
}
_NOT_A_CAUSE = re.compile(
    r"\s*(- a |Subclass types|Subtypes:|Errors:|Given value|- Expected a (path|<class 'None)|$)"
)
_REWORDED = {
    r"Option 'class_path' is not accepted.*": "beside `class_path`, the class's settings go under `init_args`",
    r"Not a valid subclass of _(fax|selmix)": "give the section's settings, or `true` for its defaults",
    r"the following arguments are required: model": "there is no `model`. Give a config with `--config FILE`",
    r"the following arguments are required: (.*)": r"these settings are required: \1",
    r"Unexpected config:$": "the config file is empty. Give it a `model` and a `data` section",
}


class BriefParser(LightningArgumentParser):
    """Ends with the cause alone. The usage text would list every option of the Trainer."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.fullmatch(r".*[Oo]ption '([\w.]+)'( is not accepted)?", message):
            message += _suggestion(unknown[1], _option_names(self))
        if (
            not self.exit_on_error
        ):  # the parser of a nested class, whose message the outer one quotes
            super().error(message, ex)
        print(f"Error: {_cause_in(message)}", file=sys.stderr)
        raise SystemExit(2)


def refuse_repeated_keys(path: Path) -> None:
    """Raise a ``UsageError`` if a mapping in the file gives a key twice, as YAML would drop the first silently."""

    class CheckingLoader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: str) -> yaml.MappingNode:
            node, first_lines = super().compose_mapping_node(anchor), dict[str, int]()
            for key, _ in node.value:
                name, line = str(key.value), key.start_mark.line + 1
                if name in first_lines and name != "<<":
                    raise UsageError(
                        f"{path} gives `{name}` twice, on lines {first_lines[name]} and {line}, and the first would "
                        "be lost. Join them into one."
                    )
                first_lines[name] = line
            return node

    if path.suffix in (".yaml", ".yml"):
        yaml.compose(path.read_bytes(), CheckingLoader)


def _option_names(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield action.dest
        for subcommand in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _option_names(subcommand)


def _cause_in(message: str) -> str:
    if "Parser key" not in message:
        return _reworded(" ".join(message.split())) + "."
    lines = re.sub(
        r"Parser key .*\nUnable to load config .*\n(?=\s*- Parser key)", "", message
    ).splitlines()
    causes = [
        row
        for row, line in enumerate(lines)
        if not _NOT_A_CAUSE.match(line) and not line.endswith(":")
    ]
    deepest = max(causes, key=lambda row: _depth(lines[row]), default=0)
    enclosing = [lines[deepest]]
    for line in reversed(lines[:deepest]):
        is_key = line.lstrip(" -").startswith(
            "Parser key"
        )  # its own text is not always indented further
        if line.strip() and _depth(line) < _depth(enclosing[0]) + is_key:
            enclosing.insert(0, line)
    setting = ".".join(re.findall(r'Parser key "(.*?)"', "".join(enclosing)))
    cause = re.sub(r'^[\s-]*(Parser key ".*?":)?\s*', "", lines[deepest])
    tried, _, rest = re.sub(
        r"\.? Got value: ", "\nGiven value: ", "\n".join(lines[deepest:])
    ).partition("Given value: ")
    given = rest.partition("\n")[0]
    if setting == "config" and (missing := re.match("File does not exist: '(.*)'", cause)):
        return f"There is no config file {os.path.relpath(missing[1])}."
    if given.endswith((".yaml", ".yml")) and re.search("No module|import path", cause):
        return f"There is no config file {given}. A section's file is sought beside its config."
    if re.match("Expected a (<class|typing)", cause):
        types = re.findall(
            r"Expected a (?:<class '|typing\.Literal)(?:\w+\.)*(.*?)(?:'>)?$", tried, re.MULTILINE
        )
        wanted = " or ".join(_TYPE_NAMES.get(name, name) for name in types if name != "NoneType")
        return f"`{setting}` must be {wanted}, but is {given!r}."
    if unknown := re.match(r"Expected a dot import path string: (.*)", cause):
        names = (
            name
            for module in _SHORT_NAME_MODULES
            for name in importlib.import_module(module).__all__
        )
        cause = (
            f"no class for this setting is named {unknown[1]!r}{_suggestion(unknown[1], names)}"
        )
        cause += ". Give your own by its import path"
    named = re.findall(
        r"class_path '(?!lightning_fax\.cli|lightning\.Lightning)(.*?)'", "".join(enclosing)
    )
    return f"in `{setting}`{f' ({named[-1]})' if named else ''}: {_reworded(cause)}."


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" -"))


def _reworded(cause: str) -> str:
    for pattern, plain in _REWORDED.items():
        cause = re.sub(pattern, plain, cause)
    return cause.rstrip(".")


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(
        name.rpartition(".")[2], {key.rpartition(".")[2] for key in known} - {name}, 2
    )
    return f". Try {' or '.join(close)}" if close else ""
