"""The wrappers around the user's DataModule."""

from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._selmix.wrapper import SelMixDataModule

__all__ = ["FaXDataModule", "SelMixDataModule"]
