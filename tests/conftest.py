import os

import pytest
import torch
from hypothesis import settings

from lightning_fax._model import record
from tests.support import ROOT

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder, seed and environment, which `seed_everything` and DDP write to."""
    environment = dict(os.environ)
    os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(record, "_saved", {})  # seeded tests reach the same weights
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    os.environ.clear()
    os.environ.update(environment)


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", action="store_true", help="run tests/devices on the simulated accelerator"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
