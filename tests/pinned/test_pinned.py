"""The public functions give the numbers and the decisions that results.json holds."""

import json
import math

import pytest

from tests.pinned.cases import CASES, RESULTS, pinned, run

STORED = json.loads(RESULTS.read_text())
TOLERANCE = 1e-5
# An iterative fit stops at a slightly different point on another CPU, and these values come from one.
FITTED = {
    "head": 2e-3,
    "probabilities": 2e-3,
    "mean_probabilities": 2e-3,
    "offsets": 2e-3,
    "labels": 2e-3,
}


def differences(found, stored, path, tolerance=TOLERANCE):
    """Yield a line for each value that differs. Counts, names and flags must be equal."""
    if isinstance(found, dict) and isinstance(stored, dict) and found.keys() == stored.keys():
        for key in stored:
            yield from differences(
                found[key], stored[key], f"{path}.{key}", FITTED.get(key, tolerance)
            )
    elif isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        for index, pair in enumerate(zip(found, stored, strict=True)):
            yield from differences(*pair, f"{path}[{index}]", tolerance)
    elif isinstance(found, int | float) and isinstance(stored, float):
        if not math.isclose(found, stored, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path} is {found}, and was {stored}."
    elif found != stored:
        yield f"{path} is {found!r}, and was {stored!r}."


@pytest.mark.parametrize("name", CASES)
def test_result(name):
    if lines := list(differences(pinned(run(name)), STORED[name], name)):
        pytest.fail("\n".join([f"{len(lines)} values differ.", *lines[:20]]), pytrace=False)


def test_every_stored_result_has_a_case():
    assert STORED.keys() == CASES.keys()
