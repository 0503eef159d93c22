"""Networks that train in minutes on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._util.checks import count
from lightning_fax.recipes._residual import initialize_by_fan_out


class SmallConvNet(nn.Module):
    """A network of three convolutions with BatchNorm, for images from 8 to about 32 pixels wide.

    It maps images of shape (N, channels, H, W) to logits. Its head is the layer ``fc``.

    Args:
        channels: 1 for gray images, and 3 for colour images.
        num_classes: The number of logits.
        width: The first convolution's channels. The other two have twice as many.
        stride: The first convolution's stride. Use 2 for images of 28 pixels and more.

    Raises:
        ValueError: If ``num_classes`` is not a positive whole number.

    Examples:
        >>> SmallConvNet(channels=1)(torch.rand(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, channels: int = 3, num_classes: int = 10, *, width: int = 16, stride: int = 1
    ) -> None:
        super().__init__()
        shapes = [(channels, width, stride), (width, 2 * width, 2), (2 * width, 2 * width, 1)]
        blocks = [
            (nn.Conv2d(a, b, 3, step, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, step in shapes
        ]
        self.features = nn.Sequential(*(layer for block in blocks for layer in block))
        self.fc = nn.Linear(8 * width, count("num_classes", num_classes))

    def forward(self, images: Tensor) -> Tensor:
        planes = self.features(images)
        height, width = planes.shape[-2], planes.shape[-1]
        # This equals adaptive pooling to 2 by 2, whose gradient is not deterministic on CUDA.
        window = [(height + 1) // 2, (width + 1) // 2]
        quarters = F.avg_pool2d(planes, window, [max(height // 2, 1), max(width // 2, 1)])
        return self.fc(quarters.expand(-1, -1, 2, 2).flatten(1))


class KimNet(nn.Module):
    """The small convolutional network that Kim et al. (2019), "Learning Not to Learn", train on Colored MNIST.

    It maps RGB images of any size, (N, 3, H, W), to logits. Its head is the layer ``fc``.

    Args:
        num_classes: The number of logits.

    Raises:
        ValueError: If ``num_classes`` is not a positive whole number.

    Examples:
        >>> KimNet()(torch.rand(2, 3, 28, 28)).shape
        torch.Size([2, 10])
    """

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.stem = _NormalizedConv(3, 32, kernel_size=5)
        self.features = nn.Sequential(
            # Pooling commutes with the ReLU, which then has a quarter of the work.
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU(),
        )
        self.fc = nn.Linear(64, count("num_classes", num_classes))
        initialize_by_fan_out(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(self.stem(images)).mean((2, 3)))


class _NormalizedConv(nn.Module):
    """BatchNorm followed by a convolution, with the norm's scale and shift folded into the kernel.

    Outputs and gradients are those of the two layers. The backward pass skips the gradient of the convolution's
    input, which is slow on a CPU. The shift enters through a channel of ones, which is zero-padded as it would be.
    """

    def __init__(self, channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.scale = nn.Parameter(torch.ones(channels, 1, 1))
        self.shift = nn.Parameter(torch.zeros(channels, 1, 1))
        self.conv = nn.Conv2d(channels, out_channels, kernel_size, padding=kernel_size // 2)

    def forward(self, images: Tensor) -> Tensor:
        planes = torch.cat([self.norm(images.contiguous()), torch.ones_like(images[:, :1])], dim=1)
        weight = self.conv.weight
        kernel = torch.cat(
            [weight * self.scale, (weight * self.shift).sum(1, keepdim=True)], dim=1
        )
        planes = planes.contiguous(memory_format=torch.channels_last)
        return F.conv2d(planes, kernel, self.conv.bias, padding=self.conv.padding)
