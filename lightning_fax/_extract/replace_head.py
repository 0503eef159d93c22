"""A head's own logits, whatever the model makes of them afterwards."""

from torch import Tensor
from torch.nn import functional as F

from lightning_fax._core.logits import by_class
from lightning_fax._extract.head import Head


def linear_logits(head: Head, features: Tensor) -> Tensor:
    """Return f W^T + b on the host."""
    own = (head.layer.weight, head.layer.bias)
    weight, *bias = (values.detach().to(features.device).float() for values in own if values is not None)
    return by_class(F.linear(features.float(), weight, *bias), len(features)).cpu()
