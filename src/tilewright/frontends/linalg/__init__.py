"""Readers of linalg on tensors, and of the upstream ops around it. They are imported only for a text that has one."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module

from xdsl.ir import Operation
from xdsl.parser import Parser

_READ = "linalg tensor arith math scf cf affine ml_program sparse_tensor"
_REFUSED = "memref bufferization vector complex index ub gpu llvm tosa quant torch tm_tensor"
_OF_IREE = "util flow hal stream iree_linalg_ext"
#: The dialects whose short forms are read here, or refused here.
DIALECTS = {*_READ.split(), *_REFUSED.split(), *_OF_IREE.split()}


@cache
def load() -> Callable[[str, type[Operation], Parser], Operation]:
    """Fills these dialects' rows of the table of readers, and gives the parser of their short forms."""
    from tilewright.frontends.linalg.syntax import parse_short_form

    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
    return parse_short_form
