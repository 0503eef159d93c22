"""Walking autograd's graph."""

from collections.abc import Container, Iterable
from typing import Any


def upstream(nodes: Iterable[Any], stops: Container[Any] = ()) -> set[Any]:
    """Return what ``nodes`` reach without passing through ``stops``."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node not in stops:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
