"""What each TTNN op asks of a card: its kernels, with their temporaries and scratch."""

import pkgutil
from importlib import import_module

from tilewright.targets.tenstorrent.demands.table import Refusal, Site, site_of

__all__ = ["Refusal", "Site", "site_of"]


for _family in pkgutil.iter_modules(__path__):  # each fills its rows of the table
    import_module(f"{__name__}.{_family.name}")
