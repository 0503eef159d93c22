"""The wrappers around the user's DataModule."""

from lightning_fax.data._fax import FaXDataModule
from lightning_fax.data._selmix import SelMixDataModule

__all__ = ["FaXDataModule", "SelMixDataModule"]
