import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_fax import functional, objectives
from lightning_fax._selmix import algorithm
from lightning_fax.functional import gain_matrix
from tests.oracle import gains_by_autograd, problem
from tests.support import Net, tune


def mean_recall(joint):
    return (joint.diagonal() / joint.sum(1)).mean()


@given(
    st.integers(2, 6),
    st.sampled_from([0.1, 1, 300, 5000]),
    st.floats(0, 1),
    st.booleans(),
    st.integers(0, 99),
)
def test_gains_agree_with_autograd(size, scale, beta, biased, seed):
    counts, prototypes, weight, bias = problem(size, scale=scale, seed=seed)
    arguments = (counts, prototypes, weight, bias if biased else None)
    expected = gains_by_autograd(mean_recall, *arguments, beta)
    assert torch.allclose(
        gain_matrix("mean_recall", *arguments, beta=beta), expected, rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("scale", [1, 100, 3000, 30000])
def test_float32_in_chunks(scale, monkeypatch):
    monkeypatch.setattr(functional, "_CHUNK", 16)
    counts, *tensors = problem(7, scale=scale)
    gain = gain_matrix(mean_recall, counts, *(tensor.float() for tensor in tensors))
    assert gain.dtype == torch.float32
    assert torch.allclose(
        gain.double(), gains_by_autograd(mean_recall, counts, *tensors), atol=1e-4
    )


def test_a_round_of_many_classes_has_the_same_gains_in_single_precision(monkeypatch):
    exact = tune(Net()).gain
    monkeypatch.setattr(algorithm, "MOST_IN_DOUBLE", 2)
    quick = tune(Net()).gain.double()
    assert not torch.equal(quick, exact)
    assert torch.allclose(quick, exact, atol=1e-5)


def test_counts_and_frequencies_agree_also_in_inference_mode():
    counts, *tensors = problem(4)
    with torch.inference_mode():
        from_frequencies = gain_matrix("min_recall", counts.double() / counts.sum(), *tensors)
    assert torch.allclose(from_frequencies, gain_matrix("min_recall", counts, *tensors))


def test_smoothing_gives_a_class_at_zero_recall_a_gain():
    counts, eye = torch.tensor([[10, 0, 0], [0, 10, 0], [10, 0, 0]]), torch.eye(3)
    assert not gain_matrix("mean_recall", counts, eye, eye).any()
    assert gain_matrix("mean_recall", counts, eye, eye, smoothing=0.5).sum(1).argmax() == 2


def test_smoothing_does_not_make_a_floor_look_met():
    counts, eye = torch.tensor([[100, 0], [12, 88]]), torch.eye(2)
    floored = objectives.Constrained("accuracy", [objectives.RecallAtLeast(0.9, classes=1)])
    with_floor, without = (
        gain_matrix(o, counts, eye, eye, smoothing=0.5)[1, 1] for o in (floored, "accuracy")
    )
    assert with_floor > 50 * without > 0


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda c: c.trace().item(), "no gradient"),
        (lambda c: c.numpy().trace(), "no gradient"),
        (lambda c: c.trace().round(), "no gradient"),
        (lambda c: c.trace() * torch.nan, "not NaN"),
        (lambda c: c.diagonal(), "one number"),
        ("recall", "Choose one of: mean_recall, min_recall"),
        (objectives.MinRecall, "an instance"),
    ],
)
def test_a_faulty_objective(objective, message):
    with pytest.raises(ValueError, match=message):
        gain_matrix(objective, *problem(3))


def test_faulty_tensors():
    counts, prototypes, weight, _ = problem(3)
    with pytest.raises(ValueError, match=r"`weight` must have the shape \(3, 5\)"):
        gain_matrix("accuracy", counts, prototypes, weight.T)
    with pytest.raises(ValueError, match="`prototypes` holds NaN"):
        gain_matrix("accuracy", counts, prototypes * torch.nan, weight)
