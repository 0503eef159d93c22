"""The callbacks, which decide when things happen."""

from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._selmix.callback import SelMixFineTune

__all__ = ["AlphaScheduler", "SelMixFineTune"]
