import dataclasses
import io
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib.text import Text
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from lightning_fax import AlphaScheduler, FaXDataModule, Scores, plots
from tests.support import Data, Net, condition, trainer, tune


def texts(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


def test_selmix_figures_show_the_runs_numbers():
    selmix = tune(Net())
    report = selmix.report
    before, after = plots.recall(report).axes[0].lines
    assert (list(before.get_xdata()), list(after.get_xdata())) == (
        report.start.recall.tolist(),
        report.best.recall.tolist(),
    )
    assert list(plots.rounds(report).axes[0].lines[0].get_ydata()) == list(report.values)
    gain, distribution = (axes.images[0].get_array() for axes in plots.pairs(selmix).axes[:2])
    assert np.array_equal(gain, selmix.gain)
    assert np.array_equal(distribution, selmix.pair_distribution)
    assert np.allclose(
        plots.confusion(report.best).axes[0].images[0].get_array().diagonal(), report.best.recall
    )


def test_the_star_stands_at_the_result_with_its_offsets():
    report = tune(Net()).report
    best = dataclasses.replace(report.best, value=0.9, violation=0.0)
    rounds = {"values": (0.2, 0.6), "violations": (0.3, 0.1), "best_round": 0}
    figure = plots.rounds(
        dataclasses.replace(report, best=best, offsets=(0.0, 1.0, 2.0), **rounds)
    )
    assert [axes.lines[1].get_xydata().tolist() for axes in figure.axes] == [[[0, 0.9]], [[0, 0]]]
    assert "offsets" in figure.axes[0].get_legend().texts[0].get_text()


@pytest.mark.parametrize("draw", [plots.recall, plots.confusion])
def test_a_hundred_long_names_stay_text_and_do_not_overlap(draw):
    names = tuple(rf"$\nosuchsymbol{k}$ {'very ' * 20}long {k}" for k in range(100))
    figure = draw(Scores("any", 0, 0, torch.randint(9, (100, 100)), names))
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) == 100
    assert not any(box.overlaps(following) for box, following in pairwise(boxes))
    assert min(box.x0 for box in boxes) >= 0


def test_samples_go_from_focused_to_full():
    images = TensorDataset(torch.ones(8, 3, 4, 4), torch.zeros(8))
    for source in (
        {"focus": torch.zeros_like},
        {"focused": TensorDataset(torch.zeros(8, 3, 4, 4), torch.zeros(8))},
    ):
        figure = plots.samples(
            FaXDataModule(Data(images), strategy="blend", **source), alphas=[0, 0.25, 1], columns=2
        )
        assert [axes.images[0].get_array().mean() for axes in figure.axes] == [
            0,
            0,
            0.25,
            0.25,
            1,
            1,
        ]


def test_grad_cam_measures_the_share_in_the_mask():
    def looking_at(channel):
        model = nn.Sequential(
            nn.Conv2d(3, 1, 1, bias=False),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(1, 2, bias=False),
        )
        model[0].weight.data, model[3].weight.data = (
            torch.eye(3)[channel].view(1, 3, 1, 1),
            torch.tensor([[1.0], [-1.0]]),
        )
        return model

    masks = (torch.arange(8) < 2).expand(2, 8, 8)
    images, models = (
        torch.stack([masks, ~masks, masks | ~masks], 1).float(),
        {f"m{k}": looking_at(k) for k in range(3)},
    )
    state = condition(models["m0"])
    assert {"m0\n100% in the mask", "m1\n0% in the mask", "m2\n25% in the mask"} <= set(
        texts(plots.grad_cam(models, images, masks, columns=1))
    )
    assert condition(models["m0"]) == state


@pytest.mark.parametrize(("side", "layer"), [(64, "layer4"), (32, "layer3")])
def test_grad_cam_explains_the_last_block_that_has_a_map(side, layer):
    model, images = resnet18(num_classes=3).eval(), torch.rand(2, 3, side, side)
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2])):
        (gradient,) = torch.autograd.grad(model(images).amax(1).sum(), seen[0])
    by_hand = (gradient.mean((2, 3), keepdim=True) * seen[0]).sum(1, keepdim=True).relu().detach()
    shown = [
        axes.images[1].get_array().data for axes in plots.grad_cam({"net": model}, images).axes[2:]
    ]
    expected = nn.functional.interpolate(by_hand, side, mode="bilinear")[:, 0]
    assert expected.max() > 0
    torch.testing.assert_close(torch.stack([torch.tensor(values) for values in shown]), expected)


def test_a_figure_shows_itself_in_a_notebook():
    assert (
        plots.alpha([{"epoch": 0, "fax/alpha": 0, "val_accuracy": 1}])
        ._repr_png_()
        .startswith(b"\x89PNG")
    )


def test_figures_reach_the_logger():
    logger = CSVLogger(".")
    trainer(AlphaScheduler(), plots.LogFigures(metric="val_loss"), logger=logger).fit(
        Net(), FaXDataModule(Data(), focus=abs)
    )
    curve = plots.alpha(Path(logger.log_dir, "metrics.csv"), "val_loss").axes[1].lines[0]
    assert list(curve.get_ydata()) == pytest.approx([0, 1 / 3, 2 / 3])
    tune(Net(), None, plots.LogFigures(), options={"logger": logger})
    saved = sorted(path.stem for path in Path(logger.log_dir, "figures").iterdir())
    assert saved == [
        "fax-alpha",
        "selmix-confusion",
        "selmix-pairs",
        "selmix-recall",
        "selmix-rounds",
    ]
    with pytest.raises(ValueError, match="no 'val_accuracy'"):
        plots.alpha(Path(logger.log_dir, "metrics.csv"))


def test_names_that_differ_only_in_the_middle_stay_apart():
    names = tuple(
        f"Animalia Chordata Aves family {k} of the genus Sturnus vulgaris" for k in range(3)
    )
    scores = Scores("any", 0, 0, torch.eye(3, dtype=torch.long), names)
    for shown in (texts(plots.recall(scores)), str(scores).partition("Warning:")[0].splitlines()):
        found = [re.search(r"Animal.*\.\.\.(\d) of", text) for text in shown]
        assert {match[1] for match in found if match} == {"0", "1", "2"}


def test_a_report_has_a_confusion_matrix_and_no_pairs():
    report = tune(Net()).report
    assert np.allclose(
        plots.confusion(report).axes[0].images[0].get_array().diagonal(), report.best.recall
    )
    with pytest.raises(ValueError, match="needs the SelMixFineTune callback"):
        plots.pairs(report)


def test_under_groups_the_pairs_and_the_recalls_are_of_cells():
    data = Data()
    for dataset in (data.train_set, data.val_set):
        dataset.groups = [("north", "south")[row % 2] for row in range(len(dataset))]
    wrapper = {"class_names": ["ant", "bee", "cat"]}
    selmix = tune(Net(), data, objective="worst_group", wrapper=wrapper)
    cells = [
        f"{name} in {group}" for group in ("north", "south") for name in ("ant", "bee", "cat")
    ]
    anchors = plots.pairs(selmix).axes[0].get_yticklabels()
    assert [label.get_text() for label in anchors] == cells
    rows = plots.cells(selmix.report).axes[0].get_yticklabels()
    assert [label.get_text() for label in rows] == sorted(cells)
