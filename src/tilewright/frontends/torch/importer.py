"""Walks an FX graph and builds its TTIR, gathering every op that cannot be built."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Operation

from tilewright.dtypes import Shape, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends.complex_numbers import Complex, as_complex, each_part
from tilewright.frontends.torch import ops  # noqa: F401 (fills the table)
from tilewright.frontends.torch.complex_ops import COMPLEX_LOWERINGS, from_pairs, involves_complex, is_complex
from tilewright.frontends.torch.decompose import Decomposer
from tilewright.frontends.torch.item_assertions import ASSERTIONS, build_assertion, only_feeds_assertions
from tilewright.frontends.torch.places import location_of
from tilewright.frontends.torch.preconditions import assert_preconditions
from tilewright.frontends.torch.sparse.formulas import FORMULAS
from tilewright.frontends.torch.symbols import SYMBOLIC, as_scalar, is_size, read_size
from tilewright.frontends.torch.table import LOWERINGS, Call, named, spec_of_parts
from tilewright.ir import ttir
from tilewright.ir.locations import describe
from tilewright.ir.tensor import Tensor, build, building, constant, full
from tilewright.runtime.arrays import as_numpy, real_pairs

_DEEPEST_DECOMPOSITION = 12
# The ops whose lowerings accept a 0-dimensional tensor for any number.
_TAKE_ITEMS = frozenset(
    named("""add sub rsub mul div floor_divide remainder pow eq ne lt le gt ge where masked_fill index_fill clamp
    clamp_min clamp_max fill full full_like new_full scalar_tensor""")
)


@dataclass(frozen=True)
class Missing:
    """An op that cannot be built."""

    node: Node
    reason: str
    location: LocationAttr

    def __str__(self) -> str:
        where = describe(self.location)
        return f"{self.node.target}{f' at {where}' if where else ''}{f': {self.reason}' if self.reason else ''}"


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
        """The graph's results. An argument that is complex in the graph is given as its pairs of parts."""
        nodes = module.graph.find_nodes(op="placeholder")
        with building(self._end, UNKNOWN_LOC):
            given = [
                from_pairs(x) if isinstance(x, Tensor) and is_complex(node.meta.get("val")) else x
                for node, x in zip(nodes, arguments, strict=False)
            ]
        results = self._run(module, given, depth)
        if not self.missing and any(isinstance(x, Complex) for x in pytree.tree_leaves(results)):
            raise UnsupportedError(
                "the model returns or writes a complex tensor, and only the values between its ops may be complex\n"
                "  hint: return torch.view_as_real() of it"
            )
        return results

    def _run(self, module: GraphModule, arguments: Sequence[Any], depth: int) -> Any:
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
            value = constant(as_numpy(real_pairs(held))) if isinstance(held, torch.Tensor) else held
            return from_pairs(value) if is_complex(held) else value
        if node.target in ASSERTIONS:
            return build_assertion(node, self._values)
        if only_feeds_assertions(node):
            return None
        if is_size(number := node.meta.get("val")):
            return _number(node, number)
        if node.target is operator.getitem:
            sequence, position = self._resolve(node.args)
            return sequence[position]
        if node.target in FORMULAS:
            return node.target(*self._resolve(node.args))  # type: ignore[operator]
        if not isinstance(node.target, OpOverload):
            raise UnsupportedError("")
        example = node.meta.get("val")
        several = isinstance(example, list | tuple)
        examples = list(example) if isinstance(example, list | tuple) else [] if example is None else [example]
        specs = tuple(spec_of_parts(each) if isinstance(each, torch.Tensor) else None for each in examples)
        if specs and all(spec and not spec.size for spec in specs):
            return _stand_in(example)
        built = self._lower(node, Call(node, specs, self._values.__getitem__, self._fresh_seed), depth)
        if not specs:
            return built
        triples = zip(built if several else [built], specs, examples, strict=True)
        results = [_match_torch_type(*each) for each in triples]
        return results if several else results[0]

    def _lower(self, node: Node, call: Call, depth: int) -> Any:
        assert isinstance(node.target, OpOverload)
        op = node.target
        if op.overloadpacket not in _TAKE_ITEMS and any(map(_is_item, node.all_input_nodes)):
            raise UnsupportedError("an argument is a number that depends on a tensor's values")
        declined, (args, kwargs) = None, _fill_defaults(op, *self._resolve((node.args, node.kwargs)))
        if (table := COMPLEX_LOWERINGS if involves_complex(node) else LOWERINGS) is LOWERINGS:
            assert_preconditions(op, call, args, kwargs)
        if op in table:
            try:
                return table[op](call, *args, **kwargs)
            except UnsupportedError as reason:
                declined = reason
        try:
            if depth == _DEEPEST_DECOMPOSITION:
                raise UnsupportedError("")
            graph, operands = self._decompose(node, op)
            return self._run(graph, self._resolve(operands), depth + 1)
        except UnsupportedError as reason:
            needs = f"it needs {op}" if depth else "it has no form" if table is COMPLEX_LOWERINGS else ""
            needs = "" if str(declined or reason) else needs + " for complex values" * (table is COMPLEX_LOWERINGS)
            raise (UnsupportedError(needs) if needs else declined or reason) from None


_UNKNOWN = object()  # a value that has no fixed type, so that its users cannot be judged


def _is_item(node: Node) -> bool:
    """Whether the node is a number such as ``x.item()``, which stays a tensor here."""
    return isinstance(number := node.meta.get("val"), SYMBOLIC) and not is_size(number)


def _number(node: Node, number: Any) -> Any:
    """A number that follows from shapes has its formula, so the ops that compute it are not needed."""
    users = [user for user in node.users if not is_size(user.meta.get("val")) and user.target not in ASSERTIONS]
    using = {getattr(user.target, "overloadpacket", None) for user in users}
    if not using:
        return True
    return (isinstance(number, torch.SymFloat) and using <= _TAKE_ITEMS and as_scalar(number)) or read_size(number)


def _match_torch_type(result: Any, spec: Spec | None, example: Any) -> Any:
    if spec is None or not spec.size or result is None:
        return _stand_in(example) if spec and not spec.size else result

    def typed(part: Tensor | float) -> Tensor:
        if not isinstance(part, Tensor):  # vmap casts a number as it would a tensor
            return full(spec.shape, part, spec.dtype)
        return (part if part.shape == spec.shape else _match_torch_shape(part, spec.shape)).to(spec.dtype)

    return each_part(as_complex(result), typed) if is_complex(example) else typed(result)


def _match_torch_shape(result: Tensor, shape: Shape) -> Tensor:
    """Gives the result torch's shape, whose dynamic sizes may have other formulas than ours."""
    if result.rank != len(shape) or any(ours - theirs for ours, theirs in zip(result.shape, shape, strict=True)):
        raise UnsupportedError(f"this form would give the shape {list(result.shape)}, not {list(shape)}")
    return build(ttir.Reshape, [result], shape, [result.dtype], shape=shape)[0]


def _stand_in(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_stand_in(each) for each in example]
    try:
        spec = spec_of_parts(example) if isinstance(example, torch.Tensor) else None
        zeros = spec and full(spec.shape, 0, spec.dtype)
    except UnsupportedError:
        return _UNKNOWN
    return _UNKNOWN if not zeros else as_complex(zeros) if is_complex(example) else zeros


def _fill_defaults(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords
