import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import Outputs, compare
from lightning_fax._compare.logistic import Solver
from lightning_fax._compare.offsets import space
from lightning_fax._model.head import Head
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import blobs, trainer


class Uploads(TorchFunctionMode):
    """Records the rows of each table of features that leaves the host, and has no room for more than ``room``."""

    def __init__(self, room):
        super().__init__()
        self.rows, self.room = [], room

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if (
            function is torch.Tensor.to
            and args[0].ndim == 2
            and args[0].is_cpu
            and not result.is_cpu
        ):
            if len(result) > self.room:
                raise torch.OutOfMemoryError
            self.rows.append(len(result))
        return result


@pytest.mark.parametrize("room", [3000, 2500])
def test_the_features_go_to_the_device_once_if_they_fit(device, room):
    x, y = blobs([1000, 1000, 1000]).tensors
    like = Head(torch.zeros(3, 6), torch.zeros(3))
    outputs = Outputs(y, features=x)
    rows = [(outputs, 1.0 * (x[:, 5] > -1))]
    solver = Solver(like.to(device.where), outputs)
    with Uploads(room) as uploads:
        heads = [solver.fit(rows, penalty) for penalty in (1.0, 10.0)]
    assert (uploads.rows == [3000]) == (room == 3000)
    torch.testing.assert_close(
        heads[1].weight.cpu(), Solver(like, outputs).fit(rows, 10.0).weight, atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("mean_recall", {}),
        (Constrained("accuracy", [RecallAtLeast(0.9, classes=2)]), {"methods": "offsets"}),
        (
            "min_recall",
            {"methods": "offsets", "forward": lambda model, batch: model(batch[0]) ** 3},
        ),
    ],
    ids=["all remedies", "a floor", "no head"],
)
def test_offsets_are_searched_on_the_device_and_are_the_cpus(
    device, objective, options, monkeypatch
):
    searched_on = set()
    predict = space.SearchSpace.predict

    def noting_the_device(self, offsets):
        searched_on.add(self.logits.device.type)
        return predict(self, offsets)

    monkeypatch.setattr(space.SearchSpace, "predict", noting_the_device)
    model = nn.Sequential(nn.Linear(6, 3))
    model[0].load_state_dict({"weight": torch.eye(3, 6), "bias": torch.tensor([1.0, 0.0, -1.5])})
    data = {
        "train": DataLoader(blobs([60, 30, 10]), 100),
        "val": DataLoader(blobs([30, 30, 30], 1), 100),
    }
    there = compare(model, data, objective, trainer=device.trainer(), **options)
    assert searched_on == {torch.device(device.where).type}
    here = compare(model, data, objective, trainer=trainer(), **options)
    assert any(here.offsets["offsets"])
    assert there.offsets["offsets"] == pytest.approx(here.offsets["offsets"], abs=0.01)
    for name, scores in here.validation.items():
        assert there.validation[name].value == pytest.approx(scores.value, abs=0.025)


def test_tags_are_refitted_on_the_device(device):
    x, _ = blobs([100]).tensors
    loader = DataLoader(TensorDataset(x, (x[:, 1:4] > 0.5).float()), 100)
    found = compare(nn.Sequential(nn.Linear(6, 3)), loader, trainer=device.trainer())
    assert found.validation["refit"].value > 0.8


def test_a_device_with_no_room_leaves_the_search_to_the_host(device, monkeypatch):
    def no_room(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", no_room)
    assert space.device_with_room(device.where, 100).type == "cpu"
