"""Each test here that takes `device` runs on CUDA under `-m gpu`, and on the simulator under `--simulate`."""

from contextlib import contextmanager

import pytest
import torch

from tests.support import trainer


class Cuda:
    where = "cuda"

    def trainer(self, *callbacks, **options):
        return trainer(*callbacks, accelerator="cuda", **options)

    @contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Simulated:
    def __init__(self, monkeypatch):
        from tests.devices import simulator

        self.simulator, self.where = simulator, simulator.DEVICE
        blocking = (
            "cpu",
            self.where.type,
        )  # Lightning knows by name which devices need blocking copies
        monkeypatch.setattr(
            "lightning.fabric.utilities.apply_func._BLOCKING_DEVICE_TYPES", blocking
        )

    def trainer(self, *callbacks, **options):
        if "mixed" in options.get("precision", ""):
            pytest.skip("autocast is not simulated")
        return trainer(*callbacks, **self.simulator.trainer_options(), **options)

    @contextmanager
    def never_waiting(self):
        self.simulator.host.may_wait = False
        try:
            yield
        finally:
            self.simulator.host.may_wait = True


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        real = [pytest.param("cuda", marks=pytest.mark.gpu)]
        kinds = ["simulated"] if metafunc.config.getoption("--simulate") else real
        metafunc.parametrize("device", kinds, indirect=True)


@pytest.fixture
def device(request, monkeypatch, short_searches):
    return Cuda() if request.param == "cuda" else Simulated(monkeypatch)
