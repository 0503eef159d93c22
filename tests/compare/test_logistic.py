import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from lightning_fax import Outputs
from lightning_fax._compare.logistic import Solver
from lightning_fax._model.head import Head
from tests.support import blobs


@pytest.mark.parametrize(("outputs", "bias"), [(3, True), (3, False), (1, True)])
@pytest.mark.parametrize("scale", [1e-2, 1e2])
def test_it_finds_scikit_learns_solution_at_any_scale(outputs, bias, scale):
    x, y = blobs([90, 30, 12][: max(outputs, 2)]).tensors
    x, weights = x * torch.arange(1, 7) + 3, torch.linspace(0.2, 3, len(y))
    like = Head(torch.zeros(outputs, 6), torch.zeros(outputs) if bias else None)
    given = Outputs(y, features=x * scale)
    parts = [(given[rows], weights[rows]) for rows in (slice(50), slice(50, None))]
    found = Solver(like, given).fit(parts, penalty=2.0).logits(x * scale).softmax(1)
    variance = float((x - x.mean(0) * bias).square().mean())
    oracle = LogisticRegression(
        C=1 / (2.0 * variance), fit_intercept=bias, tol=1e-8, max_iter=5000
    )
    expected = oracle.fit(x.double(), y, weights.numpy()).predict_proba(x.double())
    assert (found - torch.tensor(expected)).abs().max() < 0.02


@pytest.mark.parametrize(("column", "scale", "shift"), [(5, 3e4, 5e4), (0, 3e4, 0), (0, 1e-5, 0)])
def test_one_column_on_another_scale_spoils_nothing(column, scale, shift):
    """Column 0 tells the first class from the others, and column 5 is noise."""
    x, y = blobs([200, 200, 200]).tensors
    like = Head(torch.zeros(3, 6), torch.zeros(3))

    def loss():
        rows = Outputs(y, features=x)
        head = Solver(like, rows).fit([(rows, torch.ones(600))], penalty=0.1)
        return F.cross_entropy(head.logits(x), y).item()

    expected = loss()
    x[:, column] = x[:, column] * scale + shift
    assert loss() == pytest.approx(expected, abs=0.01)
