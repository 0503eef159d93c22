"""Each feature on each pattern of others' code, against that code's own predictions."""

import pytest
import torch
from sklearn.metrics import confusion_matrix

from lightning_fax import AlphaScheduler, SelMixFineTune, audit, compare, focus
from tests.projects.likenesses import LIKENESSES, ROWS


@pytest.fixture(params=LIKENESSES)
def model(request):
    return LIKENESSES[request.param]()


def counted(model, split):
    return confusion_matrix(ROWS[split].tensors[1], model.predict(ROWS[split])).tolist()


def test_fax_hides_the_shortcut_from_the_first_batch(model):
    model.fit([AlphaScheduler(focus=focus.Hide(columns=5), strategy="swap", **model.keys)])
    assert model.first_inputs.any(0).tolist() == [True] * 5 + [False]


def test_selmix_reports_the_model_that_the_project_goes_on_with(model):
    before = counted(model, "val")
    selmix = SelMixFineTune("min_recall", steps_per_epoch=2, verbose=False)
    model.train().fit([selmix])
    assert selmix.report.start.confusion.tolist() == before
    assert selmix.report.best.confusion.tolist() == counted(model, "val") != before


def test_audit_counts_a_failing_group(model):
    labels = ROWS["val"].tensors[1]
    is_wrong = model.predict(ROWS["val"]) != labels
    is_south = is_wrong | (torch.arange(len(labels)) % 9 == 0)
    sites = ["south" if flag else "north" for flag in is_south]
    found = audit(model, model.data(), groups=sites, max_rows=2500, examples=False, **model.keys)
    worst = found.slices[0]
    inside = is_wrong[is_south & (labels == worst.label)]
    assert (worst.is_group, worst.size) == (True, len(inside))
    assert worst.error_rate == pytest.approx(float(inside.float().mean()))


def test_apply_gives_the_scores_that_compare_promised(model):
    before = counted(model, "test")
    found = compare(model, model.data(), "min_recall", methods="offsets")
    found.apply(model, "offsets")
    assert found.test["as_is"].confusion.tolist() == before
    assert found.test["offsets"].confusion.tolist() == counted(model, "test") != before
