import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_fax.schedules import Constant, Linear, PiecewiseLinear, Step

unit = st.floats(0, 1)


@given(unit, unit, unit)
def test_linear_interpolates_and_ends_exactly(start, end, progress):
    schedule = Linear(start, end)
    assert schedule(progress) == pytest.approx(
        np.interp(progress, [0, 1], [start, end]), abs=1e-12
    )
    assert (schedule(0), schedule(1)) == (start, end)


@given(st.dictionaries(st.integers(1, 99), unit, min_size=1, max_size=5), unit)
def test_piecewise_linear_agrees_with_numpy(knots, progress):
    points = [(at / 100, alpha) for at, alpha in sorted(knots.items())]
    expected = np.interp(progress, *zip((0, 0), *points, (1, 1), strict=True))
    assert PiecewiseLinear(points)(progress) == pytest.approx(expected, abs=1e-9)


@given(unit, unit, unit)
def test_step_and_constant(at, value, progress):
    assert Step(at, value)(progress) == (0 if progress < at else value)
    assert Constant(value)(progress) == value


def test_points_may_set_the_ends():
    schedule = PiecewiseLinear([(0, 0.2), (1, 0.6)])
    assert [schedule(p) for p in (0, 0.5, 1)] == pytest.approx([0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Linear(end=1.5), r"`end` must be in \[0, 1\]"),
        (lambda: Constant(float("nan")), "finite number"),
        (lambda: Step(50), r"`at` must be in \[0, 1\]"),
        (lambda: PiecewiseLinear([(0.5, 0.1), (0.2, 0.3)]), "increasing progress"),
        (lambda: PiecewiseLinear([0.8, 0.5]), "must hold pairs"),
        (lambda: PiecewiseLinear([]), "must hold pairs"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(ValueError, match=message):
        build()
