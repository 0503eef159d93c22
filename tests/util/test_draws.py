import random
from contextlib import suppress

import numpy as np
import torch

from lightning_fax._util import draws


def drawn():
    return random.random(), np.random.rand(), float(torch.rand(()))


def test_the_global_generators_survive_an_error():
    with draws.isolated():
        expected = drawn()
    with suppress(ZeroDivisionError), draws.seeded(1):
        assert drawn() != expected
        raise ZeroDivisionError
    assert drawn() == expected


def test_cuda_is_seeded_before_it_is_initialised_and_gets_its_seed_back(monkeypatch):
    seeds = []
    torch.manual_seed(5)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    with draws.seeded(1):
        assert seeds == [1]
    assert seeds == [1, 5]
