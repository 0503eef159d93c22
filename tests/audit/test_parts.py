"""Which part the audit puts first, which focus it gives, and which parts give the label away."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_fax import Audit, audit, focus
from lightning_fax._audit.confounding import _aucs
from tests.audit.test_audit import CHECKS, Reads, audited, photos, rows_given_to, splits, suspects
from tests.commands.running import run, write_config
from tests.support import Data, trainer

YELLOW = torch.tensor([1.0, 1, 0]).view(3, 1, 1)


def yellow_pixels(images):
    return (images[:, 0] - images[:, 2] > 0.6).sum((1, 2))


def marked(size=400):
    images, labels, _ = photos(size)
    images[labels == 1, :, 2:5, 2:5] = YELLOW
    return images, labels


def shifted(image):
    return image.roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2))


def flipped(image):
    return image.flip([dim for dim in (1, 2) if torch.rand(()) < 0.5])


@pytest.mark.parametrize(
    ("augment", "most_hidden"), [(torch.clone, 9), (shifted, 49), (flipped, 36)]
)
def test_a_corner_mark_is_the_only_suspect_and_its_focus_follows_it(augment, most_hidden):
    images, labels = marked()
    images[:200] = torch.stack([augment(image) for image in images[:200]])
    model = Reads(lambda x: yellow_pixels(x) - 0.5)
    found = audited(model, splits(images, labels), max_rows=12_000, examples=False)
    assert suspects(found) == ["the box at the top left (rows 2-4, columns 2-4)"]
    assert [part.name for part in found.parts if part.predicts is not None] == suspects(found)
    assert any("crops or flips" in note for note in found.notes) == (augment is not torch.clone)

    context = focus.FocusContext(0.0, torch.Generator())
    stored = focus.Compose([Audit.from_dict(found.to_dict()).focus.focus])
    (hidden,) = stored((images[:200],), context)
    assert yellow_pixels(hidden).sum() <= 0.15 * yellow_pixels(images[:200]).sum()
    assert (hidden[0, 0] == 0).sum() <= most_hidden


@pytest.mark.slow
def test_a_stamp_takes_the_place_of_texture_though_it_pulls_less_than_its_own_level():
    images, labels, sign = photos(800, channels=1)
    images[..., 9:15, 9:15] += 0.2 * sign * CHECKS[:6, :6]

    # Two samples in five are judged by the stamp. In the others, a swap of it changes nothing.
    def logits(model, batch):
        stamp = (batch[0][:, 0, 9:15, 9:15] * CHECKS[:6, :6]).mean((1, 2))
        return F.one_hot((stamp > 0).long().where(batch[2] < 0.4, batch[3]), 2).float()

    # The labels are random, so that only the pulls can show the stamp.
    data = splits(images, labels[torch.randperm(800)], torch.rand(800), labels)
    found = audited(nn.Identity(), data, forward=logits, max_rows=20_000, examples=False)
    stamp, texture = found.parts[:2]
    assert (stamp.suspect, found.focus.focus.region) == (True, (9, 9, 6, 6))
    assert stamp.interval[0] < 0.4
    assert (texture.name, texture.explained_by) == ("fine texture", stamp.name)


def test_a_mark_that_predicts_the_label_is_suspect_at_a_low_pull():
    images, labels = marked()

    def logits(model, batch):
        is_marked = (yellow_pixels(batch[0]) > 0).long()
        return F.one_hot(is_marked.where(batch[2] < 0.15, batch[1]), 2).float()

    data = splits(images, labels, (torch.arange(400) // 2 % 20) / 20)
    found = audited(nn.Identity(), data, forward=logits, max_rows=15_000, examples=False)
    assert found.focus.focus.region == (2, 2, 3, 3)
    assert found.parts[0].interval[0] < 0.15


def test_a_border_that_gives_the_label_away_is_reported_though_the_model_ignores_it():
    images, labels, sign = photos(channels=1)
    frame = 1 - F.pad(torch.ones(22, 22), [1] * 4)
    blob = F.interpolate(F.pad(CHECKS[None, None, :2, :2], [1] * 4), 24, mode="bilinear")
    model = Reads(lambda x: (x * blob * (1 - frame)).mean((1, 2, 3)))
    images += 0.1 * sign * frame
    found = audited(model, splits(images, labels), max_rows=2500, examples=False)
    border = next(part for part in found.parts if part.name.startswith("the border (1"))
    assert (border.pull, border.suspect, found.focus) == (0, False, None)
    assert border.auc > 0.95
    assert "The label can be predicted from the border" in str(found)

    shuffled = splits(images, labels[torch.randperm(400)])
    found = audited(model, shuffled, max_rows=2500, examples=False)
    assert max(part.auc or 0 for part in found.parts) < 0.65
    assert "can be predicted" not in str(found)


def test_a_mark_that_the_model_ignores_is_reported_as_that_mark():
    images, labels = marked()
    images[:200] = torch.stack([flipped(image) for image in images[:200]])
    model = Reads(lambda x: x[:, 0, 12, 12] - x[:, 0, 8, 8])
    found = audited(model, splits(images, labels), max_rows=2500, examples=False)
    (telling,) = [part for part in found.parts if part.predicts is not None]
    assert (telling.focus.focus.region, telling.pull) == ((2, 2, 3, 3), 0)


def test_a_columns_auc_is_that_of_the_data_and_not_of_the_pool():
    """The model finds the rare class by this column, so the pool has too many of its high values."""
    labels = (torch.rand(16_000) < 0.1).long()
    rows = torch.randn(16_000, 2) + labels[:, None]
    data = splits(rows, labels, size=4000)
    found = audited(Reads(lambda x: x[:, 0] - 1.5), data, max_rows=2500, examples=False)
    assert found.parts[0].name == "column 0"
    assert found.parts[0].auc == pytest.approx(roc_auc_score(labels, rows[:, 0]), abs=0.03)


def test_aucs_are_scikit_learns():
    scores = torch.randint(5, (60, 3)).double()
    members = torch.rand(60, 3) < 0.3
    weights = torch.rand(60)
    expected = roc_auc_score(members, scores, average=None, sample_weight=weights)
    assert _aucs(scores, members, weights).tolist() == pytest.approx(expected)


def test_large_images_are_swapped_a_few_at_a_time(monkeypatch):
    images, labels = marked(120)
    monkeypatch.setattr("lightning_fax._audit.swaps._BATCH_BYTES", 20 * images[0].nbytes)
    model = Reads(lambda x: yellow_pixels(x) - 0.5)
    sizes = rows_given_to(model)
    found = audited(model, splits(images, labels, size=60), max_rows=2500, examples=False)
    assert max(size for size in sizes if size != 60) <= 20
    assert sum(sizes) == 120 + found.altered_rows


class TwoLeaks(Data):
    def __init__(self):
        labels = torch.arange(200) % 2
        rows = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
        rows[:, [1, 4]] += 6 * labels[:, None] - 3
        super().__init__(*map(TensorDataset, rows.chunk(2), labels.chunk(2)), 50)


class SumsTheLeaks(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1, bias=False)
        self.head.weight.data = torch.tensor([[0.0, 1, 0, 0, 1, 0, 0, 0]])

    def forward(self, rows):
        return self.head(rows)

    def training_step(self, batch):
        rows, labels = batch
        agrees = (rows[:, [1, 4]] > 0) == labels[:, None]
        Path("agreement").write_text(str(float(agrees.float().mean(0).max())))
        return self(rows).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def test_one_focus_covers_all_suspects():
    own = {"mine": lambda rows: rows * (torch.arange(8) != 4)}
    found = audit(SumsTheLeaks(), TwoLeaks(), parts=own, trainer=trainer(), max_rows=10_000)
    assert sorted(suspects(found)) == ["column 1", "mine"]
    context = focus.FocusContext(0.0, torch.Generator())
    (swapped,) = found.focus.swap_removed_part((torch.zeros(1, 8),), (torch.ones(1, 8),), context)
    assert swapped.tolist() == [[0, 1, 0, 0, 1, 0, 0, 0]]
    assert str(found).count("found.focus") == 1
    with pytest.raises(ValueError, match="does not hold its focus"):
        _ = Audit.from_dict(found.to_dict()).focus


@pytest.mark.slow
def test_the_command_prints_one_section_with_which_fit_swaps_all_suspects(capsys):
    write_config(f"{__name__}.SumsTheLeaks", f"{__name__}.TwoLeaks")
    torch.save(SumsTheLeaks().state_dict(), "net.ckpt")
    own = "{mine: {class_path: Hide, init_args: {columns: [4]}}}"
    options = "--ckpt_path", "net.ckpt", "--parts", own, "--max_rows", 10_000
    assert run("audit", "--config", "run.yaml", *options) == 0
    printed = capsys.readouterr().out
    assert printed.count("The model relies on") == 2
    (section,) = re.findall(r"^fax:\n(?: .*\n)+", printed, re.MULTILINE)
    Path("run.yaml").write_text(Path("run.yaml").read_text() + section)
    assert run("fit", "--config", "run.yaml") == 0
    assert float(Path("agreement").read_text()) < 0.75
