"""What each TTNN op asks of a card: its kernels, with their temporaries and scratch."""

from tilewright.targets.tenstorrent.demands import (  # noqa: F401
    collectives,
    decoding,
    elementwise,
    images,
    movement,
    products,
    rows,
    transfers,
)
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, site_of

__all__ = ["Refusal", "Site", "site_of"]
