"""The verdict that every text and page opens with, and that sets a command's exit status.

Nothing is judged here. Each requirement's verdict is read from its check, and put into words.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import plain
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE, TOLERANCE, FloorCheck

WORST_FIRST = ("missed", "not confirmed", "holds")
LONGEST_SUBJECT = 200  # characters; a cut in the middle could make two names alike
_SPELLED_OUT = 3  # requirements; the table has the rest
_CONSOLE_WIDTH = 110

_OTHER_RULES = "It judged by other scores than those below. Compare again for a verdict on these."

_ONE = {"missed": "is missed", "not confirmed": "is not confirmed", "holds": "holds"}
_SEVERAL = {"missed": "are missed", "not confirmed": "are not confirmed", "holds": "hold"}


@dataclass(frozen=True)
class Verdict:
    """What was checked, and what came of it.

    Attributes:
        state: The worst verdict, or None without requirements. A miss on the test data makes it "missed".
        headline: That, as a sentence.
        lines: A sentence or two on each requirement, the worst first, and on what was not checked.
        is_abridged: Whether there are more requirements than ``lines`` spells out.
    """

    state: str | None
    headline: str
    lines: Sequence[str] = ()
    is_abridged: bool = False

    @property
    def passes(self) -> bool:
        """Whether every requirement holds, and no test data misses one."""
        return self.state in (None, "holds")

    def text(self) -> str:
        """Return the verdict for the console."""
        return "\n".join(map(wrapped, [self.headline, *self.lines]))


NOTHING_REQUIRED = Verdict(None, "No requirement was set, so none was checked.")


def verdict_on(
    scores: Scores,
    data: str,
    *,
    test: Scores | None = None,
    overall: str | None = None,
    view: str | None = None,
    refers: bool = False,
) -> Verdict:
    """Put the verdicts of a classifier into words.

    Args:
        scores: The scores that hold its verdicts.
        data: What they were measured on, such as "validation data".
        test: Its scores on test data. A miss there is said beside the verdict.
        overall: The worst verdict, where a comparison has stored it.
        view: The view of the data that was scored, where a focus gives several.
        refers: Whether the scores leave out cases that go to a person.
    """
    state = overall or _worst(scores)
    if state is None:
        return NOTHING_REQUIRED
    if scores.constraints and state != _worst(scores):
        return Verdict(state, f'An earlier release stored the verdict "{state}".', [_OTHER_RULES])
    pairs = with_test_checks(scores, test)
    lines = [_sentence(check, data) + _on_test(tested) for check, tested in pairs[:_SPELLED_OUT]]
    is_abridged = len(pairs) > _SPELLED_OUT
    if is_abridged:
        lines.append("Those are the worst of the requirements.")
    if view:
        lines.append(f"The {data} was scored in its {view} view.")
    if refers:
        lines.append("Only the cases that are not referred to a person count.")
    lines.append("No data from another source was checked.")

    headline = _headline(scores.constraints, state, data)
    if test is not None and test.violation:
        headline += f" The test data misses {_missed_on_test(pairs, test)}."
        state = "missed"
    return Verdict(state, headline, lines, is_abridged)


def with_test_checks(
    scores: Scores, test: Scores | None
) -> list[tuple[FloorCheck, FloorCheck | None]]:
    """Return each check with that of the same requirement on the test data. The worst comes first."""
    pairs = list(zip(scores.constraints, counterparts(scores.constraints, test), strict=True))

    def rank(pair: tuple[FloorCheck, FloorCheck | None]) -> tuple[bool, int, float]:
        check, tested = pair
        is_missed = check.verdict == "missed" or (tested is not None and not tested.met)
        return not is_missed, WORST_FIRST.index(check.verdict), check.slack

    return sorted(pairs, key=rank)


def counterparts(checks: Sequence[FloorCheck], others: Scores | None) -> list[FloorCheck | None]:
    """Return for each check that of the same requirement among other scores, if they have it."""
    alike = defaultdict(list)
    for other in others.constraints if others else ():
        alike[subject_of(other), other.at_most].append(other)

    def nearest(check: FloorCheck) -> FloorCheck | None:
        # One rate may have two levels, and a level may follow the data, as that of coverage does.
        candidates = alike[subject_of(check), check.at_most]
        return min(candidates, key=lambda other: abs(other.floor - check.floor), default=None)

    return list(map(nearest, checks))


def subject_of(check: FloorCheck) -> str:
    """Return what a requirement is about, whether or not this data has such samples."""
    return check.subject.removesuffix(" (no samples)")


def verdict_word(check: FloorCheck) -> str:
    """Return a check's verdict. Test data that follows a tuning confirms nothing, so it only meets a level."""
    return "met" if check.on_test_data and check.met else check.verdict


def level_of(check: FloorCheck) -> str:
    """Return the required level, such as "at least 0.8"."""
    return f"{'at most' if check.at_most else 'at least'} {check.floor:.4g}"


def confidence_of(check: FloorCheck) -> str:
    return f"{100 * (check.confidence or DEFAULT_CONFIDENCE):g}%"


def value_of(check: FloorCheck) -> str:
    """Return the observed value as text."""
    return beside_level(check.observed, check) if check.has_samples else "unknown"


def beside_level(value: float, check: FloorCheck) -> str:
    """Return a value with three decimals, or with more where rounding would carry it across the level."""
    is_met = check.slack_of(value) > -TOLERANCE
    for digits in range(3, 7):
        if (check.slack_of(round(value, digits)) > -TOLERANCE) == is_met:
            break
    return f"{round(value, 10):.{digits}f}"  # as `number` rounds


def wrapped(paragraph: str) -> str:
    """Break a paragraph into lines for the console."""
    return textwrap.fill(paragraph, _CONSOLE_WIDTH, break_on_hyphens=False)


def _worst(scores: Scores) -> str | None:
    verdicts = [check.verdict for check in scores.constraints]
    # A user's own objective may have a violation that no check describes.
    if scores.violation and all(check.met for check in scores.constraints):
        verdicts.append("missed")
    return min(verdicts, key=WORST_FIRST.index, default=None)


def _headline(checks: Sequence[FloorCheck], state: str, data: str) -> str:
    counts = Counter[str](check.verdict for check in checks)
    if not counts[state]:
        return f"The objective's own requirement {_ONE[state]} on the {data}."
    one, several = _ONE, _SEVERAL
    if checks[0].on_test_data:
        one, several = one | {"holds": "is met"}, several | {"holds": "are met"}
    if len(checks) == 1:
        return f"The requirement {one[state]} on the {data}."
    if len(counts) == 1:
        return f"All {len(checks):,} requirements {several[state]} on the {data}."
    parts = [
        f"{counts[verdict]:,} {(one if counts[verdict] == 1 else several)[verdict]}"
        for verdict in WORST_FIRST
        if counts[verdict]
    ]
    return (
        f"Of {len(checks):,} requirements on the {data}, {', '.join(parts[:-1])} and {parts[-1]}."
    )


def _sentence(check: FloorCheck, data: str) -> str:
    subject = plain(subject_of(check), LONGEST_SUBJECT)
    subject = subject[:1].upper() + subject[1:]
    level = level_of(check)
    if not check.has_samples:
        return f"{subject} must be {level}, and the {data} has no samples to show that: missed."
    if verdict_word(check) == "holds" and check.bound is not None:
        return (
            f"{subject} is {level} on data like your {data}, with {confidence_of(check)} "
            "confidence."
        )
    sentence = (
        f"{subject} must be {level}, and is {value_of(check)} on the {data}: "
        f"{verdict_word(check)}."
    )
    return f"{sentence} {_doubt(check)}" if check.is_unconfirmed else sentence


def _doubt(check: FloorCheck) -> str:
    """Say how far off a value that is not confirmed may be, and how many rows would confirm it."""
    if check.bound is None:
        return "It has no confidence bound."
    limit = "at most" if check.at_most else "at least"
    known = (
        f"With {confidence_of(check)} confidence, it is only known to be {limit} "
        f"{beside_level(check.bound, check)}."
    )
    if check.rows_needed is None:
        return f"{known} It is so near the level that 100 times the rows would not confirm it."
    return f"{known} Confirming it would take about {check.rows_needed:,} rows in all, or more."


def _on_test(tested: FloorCheck | None) -> str:
    if tested is None:
        return ""
    if not tested.has_samples:
        return " The test data has no samples to show it, which counts as a miss."
    return f" The test data {'meets' if tested.met else 'misses'} it, with {value_of(tested)}."


def _missed_on_test(pairs: Sequence[tuple[FloorCheck, FloorCheck | None]], test: Scores) -> str:
    missed = sum(not check.met for check in test.constraints)
    if not missed:
        return "the objective's own requirement"
    if len(pairs) == 1:
        return "it"
    return f"{missed:,} requirement{'s' if missed > 1 else ''}"
