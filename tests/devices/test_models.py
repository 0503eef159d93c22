"""Models that cannot be copied to the device, and must be moved there and back."""

import pytest
import torch

from lightning_fax import evaluate, fine_tune_head
from tests.support import Data, Net, confusion_of


def keeps_a_graph():
    model = Net()
    model.last_logits = model.head(torch.ones(1, 8))
    return model


def holds_a_generator():
    model = Net()
    model.names = (name for name in "abc")
    return model


def compiled_forward():
    model = Net()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_in_place():
    model = Net()
    model.compile(backend="eager")
    return model


def compiled_whole():
    return torch.compile(Net(), backend="eager")


@pytest.mark.parametrize(
    "make", [keeps_a_graph, holds_a_generator, compiled_forward, compiled_in_place, compiled_whole]
)
def test_the_model_itself_is_scored_and_tuned(device, make):
    model, data, twin = make(), Data(), Net()
    stance = (
        "default" if device.where == "cuda" else "force_eager"
    )  # the compiler cannot trace the simulator
    with torch.compiler.set_stance(stance):
        scores = evaluate(model, data.val_dataloader(), trainer=device.trainer())
        report = fine_tune_head(model, data, "min_recall", steps=20, trainer=device.trainer())
    assert torch.equal(scores.confusion, confusion_of(twin, data.val_set))
    assert all(parameter.is_cpu for parameter in model.parameters())
    twin.head.load_state_dict(model.head.state_dict())
    assert torch.equal(report.best.confusion, confusion_of(twin, data.val_set))
    assert report.best.value > report.start.value
