"""A call to trace a model for. It keeps the tensors' types and strides, and none of their values."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._export.non_strict_utils import make_constraints, make_fake_inputs, produce_guards_and_solve_constraints
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake

from tilewright.errors import OptionError, UnsupportedError
from tilewright.frontends.torch.dynamic import Dims, flat_dims, traceable_shapes, without_star
from tilewright.frontends.torch.table import spec_of_tensor, to_torch
from tilewright.runtime import memory, structure
from tilewright.runtime.arrays import Layout, as_torch, dense, is_on_gpu, is_ordinary, is_torch, layout_of
from tilewright.runtime.signature import Input, Signature
from tilewright.runtime.sparse import FEWEST_ENTRIES


class Fakes(NamedTuple):
    """Tensors with no values to trace on."""

    mode: FakeTensorMode
    tensors: Sequence[torch.Tensor]
    #: Of the symbols in their shapes.
    ranges: dict[Any, Any]


class _Taker(torch.nn.Module):
    """What torch reads the names of the inputs from."""

    def forward(self, *tensors: torch.Tensor) -> None: ...


def _blank(each: Input, shape: Sequence[int], layout: Layout) -> torch.Tensor:
    dtype, (order, strides) = to_torch(each._spec.dtype), layout
    if strides and tuple(shape) == each.shape:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=dtype, device="cpu")


@dataclass(frozen=True)
class Example:
    #: All but its results.
    signature: Signature
    #: For each tensor: its layout, which decides which ops give views, and the dimensions that may vary.
    layouts: tuple[Layout, ...]
    dims: Sequence[Dims]
    #: The attributes of the arguments that a program does not take, each with its owner's path.
    left_out: tuple[tuple[str, str], ...] = ()
    is_on_gpu: bool = False
    #: Whether it has an array of NumPy's or SciPy's, so that the function is written for those.
    has_arrays: bool = False

    @cached_property
    def all_dims(self) -> Sequence[Dims]:
        """With a size for the entries of each sparse argument."""
        dims, forms = list(self.dims), self.signature.parameters
        for first, form in structure.sparse_forms(["dict", "", list(forms), list(forms.values())]):
            name = re.sub(r"\W+|^(?=\d)", "_", self.signature.inputs[first].name.rpartition(".")[0], flags=re.ASCII)
            taken = {getattr(each, "__name__", "") for own in dims for each in own.values()}
            name = next(each for n in itertools.count() if (each := f"{name}_entries{n or ''}") not in taken)
            count = structure.count(form) - 1
            dims[first + 1 : first + 1 + count] = [{0: torch.export.Dim(name, min=FEWEST_ENTRIES)}] * count
        return dims

    def like(self, tensors: Sequence[Any]) -> "Example":
        """For another call's tensors."""
        inputs = (replace(each, shape=tuple(x.shape)) for each, x in zip(self.signature.inputs, tensors, strict=True))
        signature = replace(self.signature, inputs=tuple(inputs))
        return replace(
            self, signature=signature, layouts=tuple(map(layout_of, tensors)), is_on_gpu=any(map(is_on_gpu, tensors))
        )

    def for_call(self, args: Any, kwargs: Any, *, is_fixed: bool) -> "Example":
        """With that call's containers too."""
        arguments = self.signature.named(args, kwargs)
        found = describe({name: arguments[name] for name in self.signature.parameters}, self.signature.positional)
        dims = dict(zip((each.name for each in self.signature.inputs), self.dims, strict=True))
        return found if is_fixed else replace(found, dims=[dims[each.name] for each in found.signature.inputs])

    def require_unread(self, is_mentioned: Callable[[str], bool]) -> None:
        for name, owner in self.left_out:
            if is_mentioned(name):
                hint = "pass it as an argument, an item or a field"
                raise UnsupportedError(f"the model reads {owner}.{name}, which a program does not take; {hint}")

    def arguments(self, tensors: Sequence[torch.Tensor], join: Callable[..., Any]) -> dict[str, Any]:
        given = iter(tensors)
        return {name: structure.rebuild(each, given, join) for name, each in self.signature.parameters.items()}

    def call(self, model: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        given, count = list(arguments.items()), self.signature.positional
        return model(*(value for _, value in given[:count]), **dict(given[count:]))

    @contextmanager
    def faked(self) -> Iterator[Fakes]:
        """At the end, torch checks that the trace allows the declared sizes, and fills in their ranges."""
        inputs, varying = self.signature.inputs, {"tensors": tuple(self.all_dims)} if any(self.all_dims) else None
        shapes = traceable_shapes([each.shape for each in inputs], self.all_dims)
        with tracing(None):
            blanks = tuple(map(_blank, inputs, shapes, self.layouts))
            mode, tensors, _, equalities, signature, _ = make_fake_inputs(_Taker(), blanks, {}, varying)
        taker, fakes = torch.fx.GraphModule({}, torch.fx.Graph()), Fakes(mode, tensors, {})
        for x in tensors:
            taker.graph.placeholder("x").meta["val"] = x.detach()
        yield fakes
        if varying:
            produce_guards_and_solve_constraints(mode, taker, varying, equalities, signature)
            taker.meta["inline_constraints"] = {}
            fakes.ranges.update(make_constraints(mode, taker, {"tensors": blanks}, varying, 0))


def _parameters(model: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters.values()]
    except (TypeError, ValueError):  # a function of torch's own has no signature
        return []


def describe(arguments: dict[str, Any], positional: int, dynamic_shapes: Any = None) -> Example:
    parameters, inputs, tensors, has_arrays = {}, [], [], False
    for name, value in arguments.items():
        parameters[name], leaves = structure.flatten(value, name)
        has_arrays |= any(isinstance(leaf, np.ndarray) for _, leaf in leaves)
        for path, leaf in leaves:
            try:
                tensors.append(leaf if is_torch(leaf) else as_torch(dense(leaf.__array__()).copy()))
                if is_torch(leaf) and not is_ordinary(leaf.__class__) and not is_fake(leaf):
                    raise UnsupportedError(f"it is a {type(leaf).__name__}, a kind of tensor that changes ops")
                spec = spec_of_tensor(tensors[-1], fixed=True)
            except (UnsupportedError, TypeError) as reason:
                raise UnsupportedError(f"the argument {path} cannot be compiled: {reason}") from None
            inputs.append(Input(path, spec.shape, spec.dtype.numpy))
    memory.require(sum(each._spec.bytes for each in inputs), "its arguments")
    layouts = tuple(((), ()) if is_fake(x) else layout_of(x) for x in tensors)
    signature = Signature(parameters, positional, tuple(inputs), ["value", None])
    left_out = tuple(each for name, value in arguments.items() for each in structure.left_out(value, name))
    dims = flat_dims(dynamic_shapes, parameters, tensors)
    return Example(signature, layouts, dims, left_out, any(map(is_on_gpu, tensors)), has_arrays)


def example_for(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any = None
) -> Example:
    declared = _parameters(model)
    known = [each.name for each in declared if each.kind < each.VAR_POSITIONAL]
    names = [known[position] if position < len(known) else f"arg{position}" for position in range(len(args))]
    if twice := set(names) & set(kwargs):
        raise OptionError(f"the example gives {', '.join(sorted(twice))} both by position and by keyword")
    for first, each in enumerate(declared):
        if each.kind is each.VAR_POSITIONAL:
            dynamic_shapes = without_star(dynamic_shapes, each.name, names, first)
    return describe(dict(zip(names, args, strict=True)) | kwargs, len(args), dynamic_shapes)
