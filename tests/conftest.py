import gc
import os
from functools import cache
from importlib.metadata import entry_points

import pytest
import torch
from hypothesis import settings

from lightning_fax._compare.offsets import descent
from lightning_fax._model import record
from tests.support import ROOT

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def plugins_are_listed_once():
    """Each new Trainer would read the metadata of every installed package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.fabric.utilities.registry.entry_points", cache(entry_points))
        yield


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


@pytest.fixture
def short_searches(monkeypatch):
    """Fewer gradient steps in the search for offsets, for tests that do not ask how good those are."""
    monkeypatch.setattr(descent, "_STEPS", 2)


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", action="store_true", help="run tests/devices on the simulated accelerator"
    )


def pytest_collection_finish():
    """Spare each collection of garbage a walk through torch and the other libraries."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
