"""Readers of linalg on tensors, and of the upstream ops around it. Importing a module fills its rows of the table."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
