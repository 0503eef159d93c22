import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.mark.slow
def test_this_folder_passes_on_the_simulator(request):
    if request.config.getoption("--simulate"):
        pytest.skip("this is that run")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/devices",
        "--simulate",
        "-q",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there * torch.ones(3),
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: torch.ones(3)[there.long()],
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: there.numpy(),
        lambda there: there.uniform_(generator=torch.Generator()),
    ],
)
def test_the_device_refuses(device, mistake):
    """On CUDA too, which keeps the simulator honest."""
    there = torch.tensor([2.0, 0.0, 1.0], device=device.where)
    assert (there[torch.tensor([0, 2])] + torch.tensor(1)).tolist() == [3, 2]
    with pytest.raises((RuntimeError, TypeError)):
        mistake(there)


def test_a_wait_is_noticed(device):
    there = torch.ones(3, device=device.where)
    with device.never_waiting(), pytest.raises(RuntimeError):
        bool(there.sum() > 0)


def test_the_rules_of_mps(device):
    if device.where == "cuda":
        pytest.skip("CUDA allows both")
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=device.where).double()
    with pytest.raises(RuntimeError, match="non_blocking"):
        torch.ones(2).to(device.where, non_blocking=True)
