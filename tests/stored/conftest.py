import pytest
import torch

from lightning_fax._data import rows
from lightning_fax.focus import _combined, _focusing


@pytest.fixture(autouse=True)
def donors_as_in_the_stored_runs(monkeypatch):
    """Those releases drew donors whatever their class. With their draws, all else must still come out the same."""

    def in_one_cycle(batch, context):
        size = len(context.inputs(batch))
        order = torch.randperm(size, generator=context.generator)
        return rows.take(batch, size, order.roll(1)[order.argsort()])

    monkeypatch.setattr(_combined, "donors_for", in_one_cycle)
    monkeypatch.setattr(_focusing, "class_keys", lambda batch, key, size: torch.zeros(size))
