"""The two ways to ask whether a model still gives the same: by its predictions, or by its values."""

from torch import Tensor

from lightning_fax._data.task import OneClass, Task


def same_classes(
    expected: Tensor,
    logits: Tensor,
    task: Task | None = None,
    *,
    half: bool = False,
    ranked: bool = False,
) -> bool:
    """Return whether two sets of N by K logits predict alike, apart from ties that rounding could break.

    Args:
        expected: The logits whose size sets the tolerance.
        logits: The other logits. A softmax or a temperature on them changes nothing.
        task: How the logits are read. By default, each sample has one class.
        half: Whether one of them was computed in 16 bits, which its type no longer shows after a cast.
        ranked: Whether all of a row's classes must come in the same order, and not only the first.
    """
    if expected.shape != logits.shape:
        return False
    is_coarse = half or min(expected.element_size(), logits.element_size()) < 4
    expected = expected.detach().cpu().float()
    logits = logits.detach().cpu()
    if not ranked:
        return (task or OneClass()).same_classes(expected, logits, 0.02 if is_coarse else 0.001)

    ordered, order = expected.sort(1)
    gaps = ordered.diff(dim=1)
    steps = logits.float().gather(1, order).diff(dim=1)
    if not gaps.any():
        return not steps.any()
    tie = (0.03 if is_coarse else 0.002) * ordered.abs().max()
    return not (steps[gaps > tie] < 0).any()


def close(found: Tensor, expected: Tensor, *, spread: float = 0.0, size: float = 1e-5) -> bool:
    """Return whether two tensors have the same shape and nearly the same values. Those that are not finite count as 0.

    Args:
        found: The values to check.
        expected: The values that set the tolerance.
        spread: How large the remaining differences may be together, as a share of the spread between the rows.
        size: How far each value may be off, as a share of its size.
    """
    if found.shape != expected.shape:
        return False
    found = found.float().nan_to_num(0, 0, 0)
    expected = expected.to(found).nan_to_num(0, 0, 0)
    rounding = size * expected.abs() + 1e-6
    excess = ((found - expected).abs() - rounding).relu()
    return bool(excess.norm() <= spread * (expected - expected.mean(0)).norm())
