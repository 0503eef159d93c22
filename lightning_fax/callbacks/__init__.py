"""The callbacks, which decide when things happen."""

from lightning_fax.callbacks._alpha import AlphaScheduler
from lightning_fax.callbacks._selmix import SelMixFineTune

__all__ = ["AlphaScheduler", "SelMixFineTune"]
