"""Collecting what the package warns of, since whoever reads the page must see it too."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning_fax


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Yield a list that fills with the package's own warnings. They are still shown."""
    cautions: list[str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="lightning_fax")
        warnings.filterwarnings("ignore", "Few (validation )?samples, under")  # the tables say so
        shown, ours = warnings.showwarning, Path(lightning_fax.__file__).parent

        def noted(message: Any, category: Any, filename: str, *rest: Any, **named: Any) -> None:
            if category is UserWarning and Path(filename).is_relative_to(ours):
                cautions.append(str(message))
            shown(message, category, filename, *rest, **named)

        warnings.showwarning = noted
        yield cautions
