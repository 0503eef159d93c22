"""The forms of data that FaX takes."""

from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_fax import AlphaScheduler, FaXDataModule, focus, schedules
from lightning_fax.cli import FaXCLI
from tests.support import Data, Net, Seen, blobs, trainer

Sample = namedtuple("Sample", "x y mask")


class Anything(Net):
    def training_step(self, batch, batch_idx):
        return self.head.weight.sum()


def shown(data, alpha=0.5, model=None, **options):
    seen = Seen()
    run = trainer(
        AlphaScheduler(schedules.Constant(alpha)),
        seen,
        **{"max_epochs": 1, "limit_val_batches": 0, **options},
    )
    run.fit(model or Anything(), data)
    return seen


@pytest.mark.parametrize(
    "form", [lambda *fields: fields, Sample, lambda *fields: Sample(*fields)._asdict()]
)
def test_a_table_with_masked_columns_and_its_mask_dropped_in_every_stage(form):
    class Steps(Net):
        def training_step(self, batch, batch_idx):
            self.batch = batch
            return super().training_step(
                list(batch.values()) if isinstance(batch, dict) else batch, 0
            )

        def validation_step(self, batch, batch_idx):
            assert len(batch) == 2

    samples = [form(torch.ones(6), k % 3, torch.arange(6) < 2) for k in range(8)]
    x, y, mask = (0, 1, 2) if type(samples[0]) is tuple else Sample._fields
    data = FaXDataModule(
        Data(samples, samples),
        focus=focus.Foreground(mask, -1),
        input_key=x,
        target_key=y,
        drop_keys=[mask],
    )
    model = Steps()
    assert len(shown(data, 0, model, limit_val_batches=1).held_out) == 2
    inputs = model.batch.x if form is Sample else model.batch[x]
    assert inputs.tolist() == [[1, 1, -1, -1, -1, -1]] * 8


def test_token_ids_mix_and_refuse_blending():
    tokens = [
        ({"ids": torch.tensor([5, 9, 7]), "mask": torch.ones(3, dtype=torch.long)}, 0)
        for _ in range(32)
    ]

    def hide_nines(inputs):
        return {
            "ids": inputs["ids"].masked_fill(inputs["ids"] == 9, 1),
            "mask": (inputs["ids"] != 9).long(),
        }

    inputs = shown(FaXDataModule(Data(tokens, batch_size=32), focus=hide_nines)).train[0][0]
    rows = {
        (*ids, *mask)
        for ids, mask in zip(inputs["ids"].tolist(), inputs["mask"].tolist(), strict=True)
    }
    assert rows == {(5, 9, 7, 1, 1, 1), (5, 1, 7, 1, 0, 1)}
    with pytest.raises(ValueError, match=r"makes no sense for torch.int64"):
        shown(FaXDataModule(Data(tokens), focus=hide_nines, strategy="blend"))


def test_regression_leans_less_on_a_shortcut():
    class Regression(Net):
        def __init__(self):
            super().__init__(lr=0.01)
            self.line = nn.Linear(2, 1, bias=False)
            nn.init.zeros_(self.line.weight)

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.line(batch[0])[:, 0], batch[1])

    target, found = torch.randn(128), []
    data = Data(TensorDataset(torch.stack([target, target], 1), target))
    for schedule in (schedules.Constant(1), schedules.Linear()):
        model, wrapped = (
            Regression(),
            FaXDataModule(data, focus=lambda x: x * torch.tensor([1, 0])),
        )
        trainer(AlphaScheduler(schedule), max_epochs=10, limit_val_batches=0).fit(model, wrapped)
        found.append(model.line.weight[0].tolist())
    assert found == [pytest.approx([0.5, 0.5], abs=0.03), pytest.approx([1, 0], abs=0.03)]


class Counting(Dataset):
    def __init__(self, value, size):
        self.value, self.size, self.loads = value, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return torch.full((6,), float(self.value)), index, self.value


def test_mixing_unpaired_sets_loads_only_what_it_picks_and_fields_follow():
    full, focused = Counting(1, 400), Counting(0, 7)
    inputs, index, source = shown(
        FaXDataModule(Data(full, batch_size=400), focused=focused), 0.25
    ).train[0]
    assert (full.loads, focused.loads) == (source.sum(), 400 - source.sum())
    assert full.loads == pytest.approx(100, abs=30)
    assert torch.equal(inputs[:, 0].long(), source)
    assert set(index[source == 0].tolist()) == set(range(7))


@pytest.mark.parametrize(
    "sampler", [SubsetRandomSampler(range(8)), WeightedRandomSampler([1] * 8 + [0] * 32, 8, False)]
)
@pytest.mark.parametrize("source", [{"focus": torch.zeros_like}, {"focused": Counting(0, 40)}])
def test_the_users_sampler_decides(sampler, source):
    seen = shown(FaXDataModule(Data(Counting(1, 40), sampler=sampler), **source))
    assert sorted(seen.train[0][1].tolist()) == list(range(8))


class Augmented(Counting):
    def __getitem__(self, index):
        return torch.rand(6), index, 0


@pytest.mark.parametrize(
    ("full", "focused", "message"),
    [
        (Counting(1, 20), Counting(0, 7), "hold 7 and 20 samples"),
        (Augmented(1, 20), Counting(0, 20), "random augmentation"),
        (blobs([20, 20]), blobs([20, 20], seed=1), "different targets"),
    ],
)
def test_blending_refuses_sets_that_do_not_line_up(full, focused, message):
    with pytest.raises(ValueError, match=message):
        shown(FaXDataModule(Data(full), focused=focused, strategy="blend"))


def test_mixup_trains_an_unmodified_module_and_refuses_blending():
    seen = shown(FaXDataModule(Data(), focus=focus.MixUp(3)), model=Net(), limit_val_batches=1)
    assert {batch[1].shape[1] for batch in seen.train} == {3}
    assert {bool((batch[1].amax(1) == 1).all()) for batch in seen.train} == {True, False}
    assert seen.held_out[0][1].ndim == 1
    with pytest.raises(ValueError, match="cannot be blended"):
        FaXDataModule(Data(), focus=focus.MixUp(3), strategy="blend")


def add_ten(self, batch, dataloader_idx):
    return [batch[0] + 10, *batch[1:]]


@pytest.mark.parametrize("owner", [Data, Anything])
def test_the_focus_runs_after_the_users_transfer_hook(owner, recwarn):
    hooked = type("Hooked", (owner,), {"on_after_batch_transfer": add_ten})
    base, model = (
        (hooked if owner is Data else Data)(Counting(1, 4)),
        hooked() if owner is Anything else None,
    )
    assert (shown(FaXDataModule(base, focus=torch.neg), 0, model).inputs() == -11).all()
    assert not [
        warning for warning in recwarn if "on_after_batch_transfer" in str(warning.message)
    ]


YAML = """
fax:
  strategy: mirror
  mirror_scale: 3
  focus:
    class_path: Compose
    init_args:
      focuses:
        - {class_path: Hide, init_args: {region: [0, 0, 1, 4], fill: 1}}
        - {class_path: Swapped, init_args: {focus: {class_path: Hide, init_args: {columns: [3]}}}}
        - {class_path: ColorJitter, init_args: {brightness: 0, contrast: 0, saturation: 0}}
        - class_path: PerSample
          init_args:
            transform: {class_path: torchvision.transforms.v2.RandomVerticalFlip, init_args: {p: 1}}
"""


class Flat(Net):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        self.shown = x
        return super().forward(x.flatten(1)[:, :6])


class GrayImages(Data):
    def __init__(self):
        super().__init__(
            TensorDataset(
                torch.tensor([0.25, 0.5]).view(2, 1, 1, 1).repeat(1, 3, 2, 4), torch.arange(2)
            )
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_nested_focuses_from_yaml_and_from_the_config_that_the_run_saved():
    Path("run.yaml").write_text(YAML)
    options = [
        "--trainer.max_epochs=1",
        "--trainer.limit_val_batches=0",
        "--trainer.accelerator=cpu",
    ]
    for config in ("run.yaml", "lightning_logs/version_0/config.yaml"):
        cli = FaXCLI(Flat, GrayImages, args=["fit", f"--config={config}", *options])
        assert cli.model.shown[2, 0].tolist() == [[0.25, 0.25, 0.25, 0.5], [1, 1, 1, 1]]
        assert cli.datamodule.focusing.mirror_scale == 3
