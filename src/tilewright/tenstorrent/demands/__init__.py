"""What each TTNN op asks of a card: its kernels, with their temporaries and scratch."""

from tilewright.tenstorrent.demands import decoding, elementwise, images, movement, products, rows, transfers  # noqa: F401
from tilewright.tenstorrent.demands.table import Refusal, Site, site_of

__all__ = ["Refusal", "Site", "site_of"]
