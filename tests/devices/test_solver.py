import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning_fax import Outputs
from lightning_fax._compare.logistic import Solver
from lightning_fax._model.head import Head
from tests.support import blobs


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
