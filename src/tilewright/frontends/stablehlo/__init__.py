"""Readers of StableHLO and CHLO ops. Importing a module fills its rows of the table."""

import pkgutil
from importlib import import_module

# The readers for complex values wrap the others, and so come last.
for _family in sorted(pkgutil.iter_modules(__path__), key=lambda each: each.name == "complex_numbers"):
    import_module(f"{__name__}.{_family.name}")
