"""The stand-in of a sparse tensor: a dense tensor with no values, marked with the format that eager would give it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.repeats import Layout
from tilewright.frontends.torch.sparse import formulas
from tilewright.frontends.torch.symbols import example_of
from tilewright.runtime.formats import TORCH, Format

#: In a node's metadata, and among a stand-in's attributes.
FORMAT, _PARTS = "tilewright.format", "tilewright.parts"


class Parts(NamedTuple):
    """What eager's own tensor holds: its indices, as torch's constructors take them, and then its values."""

    get: Callable[[], Sequence[torch.Tensor]]
    is_coalesced: bool


def format_in(x: Any) -> Format | None:
    return vars(x).get(FORMAT) if type(x) is FakeTensor else None


def parts_in(x: torch.Tensor) -> Parts | None:
    """None unless they are known while the model is traced."""
    return vars(x).get(_PARTS)


def with_parts(x: torch.Tensor, parts: Parts | None) -> torch.Tensor:
    vars(x)[_PARTS] = parts
    return x


def record(
    formula: Callable[..., Any],
    operands: Sequence[Any],
    shape: Sequence[Any],
    dtype: torch.dtype,
    form: Format | None,
    recorder: Any = None,
) -> torch.Tensor:
    """A new stand-in, for what the formula makes of the operands. It is dense if it has no format."""
    recorder = recorder or get_proxy_mode()
    if math.prod(map(example_of, shape)) * dtype.itemsize >= 1 << 63:
        raise UnsupportedError(f"the shape {list(shape)} is beyond what torch can trace: 2**63 bytes if it were dense")

    def node_of(x: Any) -> Any:
        return found.node if isinstance(found := recorder.tracer.unwrap_proxy(x), Proxy) else found

    given = pytree.tree_map_only((torch.Tensor, torch.SymInt), node_of, tuple(operands))
    node = recorder.tracer.create_node("call_function", formula, given, {})
    strides = torch._prims_common.make_contiguous_strides_for(tuple(shape))
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        x = Layout(torch.Size(shape), tuple(strides), 0, dtype, torch.device("cpu")).tensor(recorder.fake_mode)
        recorder.bind(x, node)
    if form:
        # Torch's compressed formats must be sorted, and SciPy's need not be.
        node.meta[FORMAT] = vars(x)[FORMAT] = replace(form, is_canonical=form.library == TORCH)
    return x


def as_sparse(x: torch.Tensor, form: Format) -> torch.Tensor:
    """For a formula that is sparse by nature."""
    return record(formulas.marked, (x,), x.shape, x.dtype, form)


def converted(x: torch.Tensor, form: Format) -> torch.Tensor:
    """For one that would otherwise be dense."""
    return record(formulas.converted, (x, form), x.shape, x.dtype, form)


def as_dense(x: torch.Tensor) -> torch.Tensor:
    return record(formulas.as_dense, (x,), x.shape, x.dtype, None)


def sampled(pattern: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The values of ``x`` at the pattern's entries."""
    return record(formulas.sampled, (pattern, x), x.shape, x.dtype, format_in(pattern))


def merged(x: torch.Tensor) -> torch.Tensor:
    """With its repeated entries added up, so that a later cast does not take them one by one."""
    return sampled(x, x)


def from_parts(
    form: Format, shape: Sequence[int], parts: Sequence[torch.Tensor], recorder: Any, *, is_weight: bool = False
) -> torch.Tensor:
    operands = list(parts), form, tuple(shape), is_weight
    return record(formulas.from_parts, operands, shape, parts[-1].dtype, form, recorder)
