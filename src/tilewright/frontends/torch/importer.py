"""Walks an FX graph and builds its TTIR, gathering every op that cannot be built."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch import ops  # noqa: F401 (fills the table)
from tilewright.frontends.torch.decompose import Decomposer
from tilewright.frontends.torch.mutation import functional_form
from tilewright.frontends.torch.symbols import SYMBOLIC, as_scalar, is_size, size_of
from tilewright.frontends.torch.table import LOWERINGS, Call, named, spec_of_tensor
from tilewright.ir import ttir
from tilewright.ir.locations import describe, located
from tilewright.ir.tensor import Tensor, build, building, constant, full
from tilewright.runtime.arrays import as_numpy

WRAPPED = "wrapped"  # the attribute under which the exported module holds the user's
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_SOURCE = torch.__file__.removesuffix("__init__.py")
_OWN_SOURCE = f"{Path(__file__).parents[2]}{os.sep}"
_DEEPEST_DECOMPOSITION = 12
# Regions that only switch a mode, with the position of their body among the arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
# The ops whose lowerings accept a 0-dimensional tensor for any number.
_TAKE_ITEMS = frozenset(
    named("""add sub rsub mul div floor_divide remainder pow eq ne lt le gt ge where masked_fill index_fill clamp
    clamp_min clamp_max fill full full_like new_full scalar_tensor _assert_scalar sym_constrain_range_for_size""")
)
_ASSERTIONS = frozenset(named("_assert_scalar sym_constrain_range sym_constrain_range_for_size"))


@dataclass(frozen=True)
class Missing:
    """An op that cannot be built."""

    node: Node
    reason: str
    location: LocationAttr

    def __str__(self) -> str:
        where = describe(self.location)
        return f"{self.node.target}{f' at {where}' if where else ''}{f': {self.reason}' if self.reason else ''}"


def is_users_source(file: str) -> bool:
    return not file.startswith((_TORCH_SOURCE, _OWN_SOURCE, "<eval_with_key>"))


def location_of(node: Node) -> LocationAttr:
    """The innermost module and the innermost line outside torch that made the node."""
    path = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
    path = path.removeprefix(WRAPPED).removeprefix(".") if path.partition(".")[0] == WRAPPED else path
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users_source(frame[0])]
    return located(path, frames[-1][0], int(frames[-1][1])) if frames else located(path)


class Importer:
    """Builds ops in front of ``end``. After a `Missing` op it goes on with zeros, to find the rest."""

    def __init__(self, end: Operation, fresh_seed: Callable[[Node], Tensor]) -> None:
        self.missing: list[Missing] = []
        self._end = end
        #: It is for the node of the model's own graph that is being built.
        self._fresh_seed: Callable[[], Tensor] = lambda: fresh_seed(self._node)
        self._node: Any = None
        self._values: dict[Node, Any] = {}
        self._decompose = Decomposer()

    def run(self, module: GraphModule, arguments: Sequence[Any], depth: int = 0) -> Any:
        """The graph's results. Within a decomposition, where ``depth`` is positive, a missing op raises."""
        given = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(given)
            elif node.op == "output":
                return self._resolve(node.args[0])
            elif depth:
                self._values[node] = self._build(module, node, depth)
            else:
                self._values[node] = self._build_or_record(module, node)
        raise AssertionError("an FX graph ends in its output")

    def _resolve(self, argument: Any) -> Any:
        return torch.fx.node.map_arg(argument, self._values.__getitem__)

    def _build_or_record(self, module: GraphModule, node: Node) -> Any:
        self._node, location = node, location_of(node)
        with building(self._end, location):
            if any(self._values[operand] is _UNKNOWN for operand in node.all_input_nodes):
                return _stand_in(node.meta.get("val"))
            try:
                return self._build(module, node, 0)
            except (UnsupportedError, ValueError) as reason:  # the second is a shape rule's refusal
                self.missing.append(Missing(node, str(reason), location))
                return _stand_in(node.meta.get("val"))

    def _build(self, module: GraphModule, node: Node, depth: int) -> Any:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(module)
            return constant(as_numpy(held)) if isinstance(held, torch.Tensor) else held
        if is_size(number := node.meta.get("val")):
            return _number(node, number)
        if node.target is operator.getitem:
            sequence, position = self._resolve(node.args)
            return sequence[position]
        if (body := _REGIONS.get(getattr(node.target, "__name__", ""))) is not None:
            region, *operands = self._resolve(node.args[body:])
            return self.run(region, operands, depth)
        if not isinstance(node.target, OpOverload):
            raise UnsupportedError("")
        example = node.meta.get("val")
        several = isinstance(example, list | tuple)
        examples = list(example) if isinstance(example, list | tuple) else [] if example is None else [example]
        specs = tuple(spec_of_tensor(each) if isinstance(each, torch.Tensor) else None for each in examples)
        if specs and all(spec and not spec.size for spec in specs):
            return _stand_in(example)
        built = self._lower(node, Call(node, specs, self._values.__getitem__, self._fresh_seed), depth)
        if not specs:
            return built
        results = []
        for result, spec in zip(built if several else [built], specs, strict=True):
            if spec and not spec.size:
                result = full(spec.shape, 0, spec.dtype)
            if spec and result is not None and result.shape != spec.shape:
                result = _as_torch_spells_it(result, spec.shape)
            results.append(result.to(spec.dtype) if spec and result is not None else result)
        return results if several else results[0]

    def _lower(self, node: Node, call: Call, depth: int) -> Any:
        assert isinstance(node.target, OpOverload)
        op = functional_form(node.target) or node.target
        if op.overloadpacket not in _TAKE_ITEMS and any(map(_is_item, node.all_input_nodes)):
            raise UnsupportedError("an argument is a number that depends on a tensor's values")
        declined = None
        if op in LOWERINGS:
            args, kwargs = _by_schema(op, *self._resolve((node.args, node.kwargs)))
            try:
                return LOWERINGS[op](call, *args, **kwargs)
            except UnsupportedError as reason:
                declined = reason
        try:
            if depth == _DEEPEST_DECOMPOSITION:
                raise UnsupportedError("")
            graph, operands = self._decompose(node, op)
            return self.run(graph, self._resolve(operands), depth + 1)
        except UnsupportedError as reason:
            needs = f"it needs {op}" if depth and not str(declined or reason) else ""
            raise (UnsupportedError(needs) if needs else declined or reason) from None


_UNKNOWN = object()  # a value that has no fixed type, so that its users cannot be judged


def _is_item(node: Node) -> bool:
    """Whether the node is a number such as ``x.item()``, which stays a tensor here."""
    return isinstance(number := node.meta.get("val"), SYMBOLIC) and not is_size(number)


def _number(node: Node, number: Any) -> Any:
    """A number that follows from shapes has its formula, so the ops that compute it are not needed."""
    users = [user for user in node.users if not is_size(user.meta.get("val"))]
    using = {getattr(user.target, "overloadpacket", None) for user in users}
    if using <= _ASSERTIONS:  # the program checks what they say before it runs
        return True
    return (isinstance(number, torch.SymFloat) and using <= _TAKE_ITEMS and as_scalar(number)) or size_of(number)


def _as_torch_spells_it(result: Tensor, shape: Shape) -> Tensor:
    """Two formulas of one size may differ."""
    if result.rank != len(shape) or any(ours - theirs for ours, theirs in zip(result.shape, shape, strict=True)):
        raise UnsupportedError(f"this form would give the shape {list(result.shape)}, not {list(shape)}")
    return build(ttir.Reshape, [result], shape, [result.dtype], shape=shape)[0]


def _stand_in(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_stand_in(each) for each in example]
    try:
        spec = spec_of_tensor(example) if isinstance(example, torch.Tensor) else None
        return full(spec.shape, 0, spec.dtype) if spec else _UNKNOWN
    except UnsupportedError:
        return _UNKNOWN


def _by_schema(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords
