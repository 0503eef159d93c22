"""The scores on the views of a focus, as text."""

from lightning_fax._fax.view_scores import ViewScores
from lightning_fax._render.table import Table, number
from lightning_fax._scoring.unconfirmed import notes_on_rows
from lightning_fax._util.text import plain

DESCRIPTIONS = {
    "full": "as they are",
    "focused": "without what the focus removes",
    "swapped": "with that part from another sample",
}


def text(views: ViewScores) -> str:
    """Return a row for each view, how far the model leans on the shortcut, and what to expect without it."""
    first = next(iter(views.values()))
    changed = views.details.changed
    header = [
        "inputs",
        plain(first.objective, 40),
        f"worst {first.details.task.noun}",
        "predictions changed",
    ]
    rows = [
        [
            f"{name}: {DESCRIPTIONS[name]}",
            number(scores.value),
            number(scores.details.min_recall),
            f"{changed[name]:.1%}" if name in changed else "-",
        ]
        for name, scores in views.items()
    ]
    notes = [*_reliance(views), *_expectation(views), *notes_on_rows(first)]
    return Table(header, rows, notes).text()


def _reliance(views: ViewScores) -> list[str]:
    # Two views can score alike by chance, so this goes by the predictions that change.
    view = "swapped" if "swapped" in views else "focused"
    reliance = views.details.reliance.get(view)
    if reliance is None or not reliance.samples:
        return []
    action = "Swapping" if view == "swapped" else "Removing"
    return [reliance.describe(action, views[view].details.rows)]


def _expectation(views: ViewScores) -> list[str]:
    if "swapped" not in views:
        return [
            'For the score where that part is unrelated to the class, add "swapped" to `views`.'
        ]
    swapped = views["swapped"].value
    lowest = min(swapped, views["full"].value) if "full" in views else swapped
    lines = [
        f"Expect {'about' if 'full' in views else 'at most'} {lowest:.3f} where that part is "
        "unrelated to the class. A shortcut that the focus leaves in is not seen."
    ]
    if lowest < swapped:
        lines.append(
            "That is the full score, the lower of the two: swapped samples can flatter a model."
        )
    return lines
