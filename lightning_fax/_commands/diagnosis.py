"""Finding the setting that jsonargparse refused, by holding each one against the signature that it is meant for.

Its own message lists every type that a value might have had, at every level. This runs only after a refusal, so it
never stops a config that works.
"""

import dataclasses
import difflib
import inspect
import pkgutil
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from lightning_fax._core.checks import UsageError

_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")


def diagnose(given: Iterable[tuple[str, Any]], sections: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Raise a ``UsageError`` for the first faulty setting, if one can be found.

    Args:
        given: The top-level keys and their values, in order.
        sections: The type of each top-level key that is known here.
        fixed: The class of each section that needs no ``class_path``.
    """
    check = _Check(dict(fixed))
    for key, value in _nested(given):
        if key in sections:
            check.value(key, value, sections[key])
    for key, kind in check.classes.items():
        required = (p.name for p in _parameters(kind).values() if p.default is p.empty and not _is_open(p))
        missing = [name for name in required if f"{key}.{name}" not in check.seen]
        in_section = _is_section(_members(sections[key.partition(".")[0].partition("[")[0]]))
        if missing and in_section and isinstance(kind, type):  # a link may fill in those of the model or the data
            raise UsageError(f"in `{key}`: {kind.__name__} needs `{missing[0]}`. Give it under `init_args`.")


class _Check:
    def __init__(self, classes: dict[str, Any]) -> None:
        self.classes = classes
        self.seen: set[str] = set()

    def value(self, key: str, value: Any, hint: Any) -> None:
        self.seen.add(key)
        members = _members(hint)
        takes_class = any(_is_class(member) or _origin(member) is Callable for member in members)
        items = [typing.get_args(member)[0] for member in members if _is_list(member)]
        if isinstance(value, list) and items:
            for index, item in enumerate(value):
                self.value(f"{key}[{index}]", item, items[0])
        elif isinstance(value, dict) and value and takes_class and (key in self.classes or "class_path" in value):
            self._instance(key, value, members)
        elif isinstance(value, str) and takes_class and not _is_section(members):
            with suppress(UsageError) if str in members else nullcontext():
                self.classes[key] = _resolve(key, value, members)
        elif not isinstance(value, dict) or not value or not takes_class:
            if _is_section(members) and not isinstance(value, bool | None):
                raise UsageError(f"in `{key}`: give the section's settings, or `true` for its defaults.")
            if value is not None and not _accepts(hint, value):
                raise UsageError(f"`{key}` must be {_describe(members)}, but is {value!r}.")

    def _instance(self, key: str, spec: dict[str, Any], members: Sequence[Any]) -> None:
        beside = {name: value for name, value in spec.items() if name not in _SPEC_KEYS}
        if "class_path" in spec:
            self.classes[key] = _resolve(key, str(spec["class_path"]), members)
            if beside:
                raise UsageError(f"in `{key}`: put `{next(iter(beside))}` under `init_args`, beside `class_path`.")
        if not isinstance(arguments := spec.get("init_args") or {}, dict):
            raise UsageError(f"`{key}.init_args` must hold names and values, but is {arguments!r}.")
        parameters = _parameters(self.classes[key])
        for name, value in _nested({**beside, **arguments}.items()):
            if name in parameters:
                self.value(f"{key}.{name}", value, parameters[name].annotation)
            elif name != "help" and not name.endswith("+") and not any(map(_is_open, parameters.values())):
                raise UsageError(f"`{key}` has no setting `{name}`. {_suggest(name, list(parameters))}.")


def _nested(given: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for dotted, value in given:
        key, _, rest = str(dotted).partition(".")
        if rest.startswith(("init_args.", "dict_kwargs.")):
            yield key, dict([next(_nested([(rest, value)]))])
        else:
            yield key, {rest: value} if rest else value


def _resolve(key: str, name: str, members: Sequence[Any]) -> Any:
    if "." in name:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"in `{key}`: cannot import {name!r} ({error}).") from None
    known = {kind.__name__: kind for member in members if _is_class(member) for kind in _family(_origin(member))}
    if name not in known:
        public = sorted(n for n, kind in known.items() if not n.startswith("_") and not inspect.isabstract(kind))
        raise UsageError(f"in `{key}`: unknown name {name!r}. {_suggest(name, public)}, or give a full import path.")
    return known[name]


def _suggest(name: str, valid: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, valid, 3)
    return f"Try {' or '.join(close)}" if close else f"Choose one of: {', '.join(valid) or '(none)'}"


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _parameters(kind: Any) -> Mapping[str, inspect.Parameter]:
    for evaluate in (True, False):
        with suppress(NameError, TypeError, ValueError):
            return inspect.signature(kind, eval_str=evaluate).parameters
    return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}


def _accepts(hint: Any, value: Any) -> bool:
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=Any if hint is inspect.Parameter.empty else hint)
    except ValueError:  # a type that jsonargparse does not check
        return True
    for form in (value, str(value)):  # on the command line, 7 may be meant as text
        with suppress(ArgumentError):
            return bool(parser.parse_object({"value": form}))
    return False


def _describe(members: Sequence[Any]) -> str:
    words = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
    names = (
        words.get(member) or re.sub(r"\w+\.(?=\w)", "", member.__name__ if type(member) is type else str(member))
        for member in members
        if member is not type(None)
    )
    return " or ".join(names)


def _members(hint: Any) -> Sequence[Any]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]


def _origin(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _is_class(hint: Any) -> bool:
    """Whether a config builds it from a ``class_path``."""
    plain = ("builtins", "typing", "inspect", "pathlib", "os", "datetime", "collections")
    return isinstance(_origin(hint), type) and _origin(hint).__module__.partition(".")[0] not in plain


def _is_list(hint: Any) -> bool:
    return typing.get_origin(hint) in (list, Sequence, Iterable) and bool(typing.get_args(hint))


def _is_section(members: Sequence[Any]) -> bool:
    return bool in members and any(map(dataclasses.is_dataclass, members))


def _is_open(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
