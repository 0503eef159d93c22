"""Two CPU processes against one. Each launch runs several fits, since starting processes is what takes the time."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_fax import Report
from tests import distributed
from tests.support import Net, confusion_of, same_weights, weights

SCRIPT = ["-m", "tests.distributed"]


def launch(*commands):
    """Return the exit codes and the output. A hang ends in a timeout."""
    with open("output.txt", "w+") as output:
        processes = [
            subprocess.Popen([sys.executable, *command], stdout=output, stderr=output)
            for command in commands
        ]
        try:
            codes = [process.wait(timeout=300) for process in processes]
        finally:
            for process in processes:
                process.terminate()
        output.seek(0)
        return codes, output.read()


def ranks(name):
    return [torch.load(f"{name}-{rank}.pt") for rank in (0, 1)]


def check_selmix(name):
    distributed.selmix("single", {})
    single, (first, second) = torch.load("single-0.pt"), ranks(name)
    assert torch.equal(
        first["report"]["start"]["confusion"], confusion_of(Net(), distributed.VALIDATION)
    )
    assert torch.allclose(first["first_gain"], single["first_gain"], atol=1e-6)
    for key in ("confusion", "distribution", "pseudo_labels"):
        assert torch.equal(first[key], second[key])
    assert torch.equal(first["pseudo_labels"], Net().eval()(distributed.POOL).argmax(1))
    assert first["report"]["best_round"] == second["report"]["best_round"]
    assert same_weights(first["weights"], second["weights"])
    assert same_weights(first["weights"], weights(Net.load_from_checkpoint(second["path"])))
    assert (first["inputs"] != second["inputs"]).any(1).float().mean() > 0.5


def check_groups_and_offsets(first, second):
    assert same_weights(first["weights"], second["weights"])
    model, report = Net(), Report.from_dict(first["result"])
    model.load_state_dict(first["weights"])
    assert (min(report.violations) > 0, report.best.violation, report.offsets is None) == (
        True,
        0,
        False,
    )
    for name in "abc":
        rows = [row for row, group in enumerate(distributed.GROUPS) if group == name]
        expected = confusion_of(model, TensorDataset(*distributed.VALIDATION[rows]))
        assert torch.equal(report.best.groups[name].confusion, expected)


def check_remedies():
    distributed.remedies("single", {})
    single, (first, second) = torch.load("single-0.pt"), ranks("remedies")
    assert first["found"] == second["found"]
    assert same_weights(first["weights"], second["weights"])
    assert torch.equal(first["counts"], single["counts"])
    for kind in ("sliced", "streamed"):  # each rank has its own part of the validation data
        assert torch.equal(second[kind], single["counts"].sum(0))
    assert torch.allclose(
        first["weights"]["head.weight"], single["weights"]["head.weight"], atol=1e-4
    )
    assert max(first["rows"], second["rows"]) < 0.6 * single["rows"]


def check_tagging():
    distributed.tagging("single", {})
    single = torch.load("single-0.pt")
    assert torch.equal(single["metric"], single["as_is"])
    for seen in ranks("tagging"):
        torch.testing.assert_close(seen, single)


def check_all(codes, output, error):
    """The script's last fit fails on one rank alone, which must end the job with that rank's `error`."""
    assert all(codes), output
    assert error in output, output
    for name in ("selmix", "late", "unsharded", "alone"):
        check_selmix(name)
    check_groups_and_offsets(*ranks("grouped"))
    check_remedies()
    check_tagging()
    for whole, resumed in zip(ranks("selmix"), ranks("resumed"), strict=True):
        assert torch.equal(resumed["inputs"], whole["inputs"][5 * 16 :])
        assert same_weights(resumed["weights"], whole["weights"])
    assert same_weights(ranks("late")[0]["weights"], ranks("selmix")[0]["weights"])
    first, second = (rank["weights"] for rank in ranks("backbone"))
    assert same_weights(first, second)
    assert not torch.equal(first["body.0.weight"], Net().body[0].weight)
    for name in ("focus", "focused"):
        first, second = (rank["inputs"][:, 0].view(3, 32) for rank in ranks(name))
        assert torch.equal(
            torch.cat([first, second], 1).abs().sort().values, torch.arange(1.0, 65).expand(3, -1)
        )
        assert not torch.equal(first[0].abs(), first[1].abs())
        assert 0.25 < (first.sign() == second.sign()).float().mean() < 0.75


def check_each_row_counts_once():
    expected = confusion_of(Net(), distributed.VALIDATION)
    first, second = ranks("uneven")
    torch.testing.assert_close(first, second)
    for name, (confusion, training_counts, _) in first.items():
        assert torch.equal(confusion, expected), name
        assert training_counts.tolist() == [40, 40, 1], name
    assert [path.name for path in Path().glob("prepared-*")] == ["prepared-0"]
    first, second = ranks("one")
    torch.testing.assert_close([*first, *second], [expected] * 4)


@pytest.mark.slow
def test_ddp():
    check_all(*launch([*SCRIPT, "ddp"]), "shuffles or mixes the rows")
    check_each_row_counts_once()
    distributed.mirrored("whole", {}, 32)
    whole, (first, second) = torch.load("whole-0.pt"), ranks("mirrored")
    torch.testing.assert_close(first["weights"], whole["weights"])
    assert (
        first["first_class"] == second["first_class"] == pytest.approx(40 / 81)
    )  # the sampler's padding is left out
    assert first["counts"].sum() == second["counts"].sum() == 81


@pytest.mark.slow
def test_two_nodes_started_by_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    codes, output = launch(
        *([*torchrun, f"--node-rank={node}", *SCRIPT, "torchrun"] for node in (0, 1))
    )
    check_all(codes, output, "On rank 1: The features that enter the head hold NaN")


@pytest.mark.slow
def test_ddp_spawn():
    codes, output = launch([*SCRIPT, "ddp_spawn"])
    assert codes == [0], output
    parent, worker = torch.load("parent.pt"), ranks("selmix")[0]
    assert (parent["report"]["values"], parent["path"]) == (
        worker["report"]["values"],
        worker["path"],
    )
    check_selmix("selmix")


@pytest.mark.gpu
def test_nccl():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    codes, output = launch([*SCRIPT, "nccl"])
    assert codes == [0], output
    first, second = ranks("selmix")
    assert first["confusion"].sum() == len(distributed.VALIDATION)
    assert torch.equal(first["distribution"], second["distribution"])
