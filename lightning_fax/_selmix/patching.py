"""Standing between the Trainer and a public method of its strategy, where Lightning has no hook."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_fax._model.changes import Changes


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any], changes: Changes) -> None:
    """Until ``changes`` closes, send calls of a method to ``wrapper``, with that method as the first argument."""
    if name not in vars(owner):
        changes.callback(delattr, owner, name)
    changes.set(owner, name, partial(wrapper, getattr(owner, name)))
