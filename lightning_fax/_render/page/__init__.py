"""One self-contained HTML page, from plain values. It has no script, and loads nothing."""

from lightning_fax._render.page.content import Mistake, Page, Remedies
from lightning_fax._render.page.document import write

__all__ = ["Mistake", "Page", "Remedies", "write"]
