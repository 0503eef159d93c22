"""The papers' data sets, networks and modules, and those for your own files. Configs name them by these paths."""

from lightning_fax.recipes._cifar import CIFAR, LongTailedCIFAR
from lightning_fax.recipes._classifier import Classifier
from lightning_fax.recipes._colored_digits import ColoredMNIST, uncolored
from lightning_fax.recipes._digits import ColoredDigits, LongTailedDigits
from lightning_fax.recipes._digits_on_photos import DigitsOnPhotos
from lightning_fax.recipes._fixmatch import FixMatch
from lightning_fax.recipes._image_classifier import ImageClassifier
from lightning_fax.recipes._image_folders import ImageFolders
from lightning_fax.recipes._image_network import ImageNetwork
from lightning_fax.recipes._image_table import ImageTable
from lightning_fax.recipes._long_tail import long_tailed
from lightning_fax.recipes._masked_images import MaskedImages
from lightning_fax.recipes._residual import PreActResNet18, PyramidNet, ResNet32, WideResNet
from lightning_fax.recipes._small_networks import KimNet, SmallConvNet

__all__ = [
    "CIFAR",
    "Classifier",
    "ColoredDigits",
    "ColoredMNIST",
    "DigitsOnPhotos",
    "FixMatch",
    "ImageClassifier",
    "ImageFolders",
    "ImageNetwork",
    "ImageTable",
    "KimNet",
    "LongTailedCIFAR",
    "LongTailedDigits",
    "MaskedImages",
    "PreActResNet18",
    "PyramidNet",
    "ResNet32",
    "SmallConvNet",
    "WideResNet",
    "long_tailed",
    "uncolored",
]
