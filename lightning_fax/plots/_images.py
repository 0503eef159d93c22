"""Figures of the user's own images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from lightning_fax._audit.pictures import displayable
from lightning_fax._fax.previews import training_views
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._util.checks import UsageError, count
from lightning_fax.focus._base import describe
from lightning_fax.focus._foreground import foreground_of
from lightning_fax.plots import _style
from lightning_fax.plots._attribution import grad_cam_maps


def samples(
    datamodule: FaXDataModule,
    *,
    alphas: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    columns: int = 8,
    model: nn.Module | None = None,
) -> Figure:
    """Show training images as FaX will give them to the model, in one row for each alpha. This needs no training.

    Args:
        datamodule: Your data, wrapped with its focus.
        alphas: The value of alpha in each row.
        columns: How many images to show. They come from one batch.
        model: Your LightningModule. It is needed only if it has transfer hooks that change the inputs.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the inputs are not images of shape (N, 1 or 3, H, W), or an alpha is not from 0 to 1.

    Examples:
        >>> from lightning_fax import focus, recipes
        >>> data = FaXDataModule(recipes.ColoredDigits(), focus=focus.Grayscale())
        >>> figure = samples(data, alphas=(0, 1), columns=3)
    """
    columns = count("columns", columns)
    views = training_views(datamodule, alphas, columns, model)
    # All rows are stretched by the same amount, so that they can be compared.
    shown = displayable(torch.stack([_images(view)[:columns] for view in views]))
    figure = _style.figure(0.9 * shown.shape[1] + 1.1, 0.9 * len(shown) + 0.1)
    grid = figure.subplots(len(shown), shown.shape[1], squeeze=False)
    for row, alpha, images in zip(grid, alphas, shown, strict=True):
        _draw_row(row, images, f"alpha {alpha:g}")
    return figure


def grad_cam(
    models: Mapping[str, nn.Module],
    inputs: Tensor,
    masks: Tensor | None = None,
    *,
    layer: str | None = None,
    covariates: Sequence[Tensor] = (),
    columns: int = 8,
) -> Figure:
    """Show where each model looks for the class that it predicts, in one row for each model.

    The heat maps are Grad-CAM (Selvaraju et al., 2017), as captum computes it.

    Args:
        models: The classifiers, each under the name to show.
        inputs: Images of shape (N, 1 or 3, H, W), prepared as the models take them.
        masks: A foreground mask for each image. Each row then states the mean share of the heat map that lies inside
            the mask, over all N images.
        layer: The dotted name of the layer to explain. By default, the last feature map, after its activation.
        covariates: Further arguments for the models, each with a row for each image.
        columns: How many of the images to show.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the inputs are not images, the masks do not fit them, or a model has no such feature map.

    Examples:
        >>> from lightning_fax.recipes import SmallConvNet
        >>> figure = grad_cam({"untrained": SmallConvNet()}, torch.rand(2, 3, 16, 16))
    """
    images = _images(inputs)
    inside = None if masks is None else foreground_of(masks.cpu(), images).any(1).float()
    shown = displayable(images[: count("columns", columns)])
    figure = _style.figure(0.95 * len(shown) + 2, 0.95 * (len(models) + 1) + 0.1)
    first, *rows = figure.subplots(len(models) + 1, len(shown), squeeze=False)
    title = "input" if inside is None else f"input\n{inside.mean():.0%} is in the mask"
    _draw_row(first, shown, title)

    for row, (name, model) in zip(rows, models.items(), strict=True):
        maps = grad_cam_maps(model, inputs, covariates, layer)
        title = _style.text(name)
        if inside is not None:
            # An empty map has a share of NaN, and is left out.
            shares = (maps * inside).sum((1, 2)) / maps.sum((1, 2))
            title += f"\n{shares.nanmean():.0%} in the mask"
        _draw_row(row, shown.mean(1, keepdim=True), title)
        for index, axes in enumerate(row):
            axes.imshow(maps[index], cmap="inferno", alpha=0.75, vmin=0)
            if inside is not None and 0 < inside[index].mean() < 1:  # the mask has an outline
                axes.contour(inside[index], [0.5], colors="cyan", linewidths=0.6)
    return figure


def _images(inputs: Any) -> Tensor:
    """Return the inputs as floats on the host, and refuse what is not a batch of images."""
    if not isinstance(inputs, Tensor) or inputs.ndim != 4 or inputs.shape[1] not in (1, 3):
        raise UsageError(
            "This figure shows images of shape (N, 1 or 3, H, W), but the inputs have "
            f"{describe(inputs)}."
        )
    return inputs.detach().cpu().float()


def _draw_row(row: Sequence[Axes], images: Tensor, title: str) -> None:
    for axes, image in zip(row, images, strict=True):
        axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
        axes.set(xticks=[], yticks=[])
    row[0].set_ylabel(title, rotation=0, ha="right", va="center")
