"""Torch's own decompositions, for the ops that the table lacks."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.functionalize import functionalize
from tilewright.frontends.torch.recorder import Recorder
from tilewright.frontends.torch.sequences import without_onednn
from tilewright.frontends.torch.symbols import SYMBOLIC, add_meanings, as_condition, is_size, read_size, read_sizes
from tilewright.frontends.torch.table import aten, overloads_of
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.expression import PARAMETER, Expression, parameter
from tilewright.ir.parameters.operators import OPERATORS
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, size_of


@cache
def _torch_table() -> dict[Any, Callable[..., Any]]:
    from torch import _decomp  # slow to import, and most models never need it

    return dict(_decomp.decomposition_table)


def _for_each(op: Any, *args: Any, **kwargs: Any) -> list[Any]:
    count = max(len(arg) for arg in args if isinstance(arg, list))
    return [op(*(arg[n] if isinstance(arg, list) else arg for arg in args), **kwargs) for n in range(count)]


def _definition(op: OpOverload, layouts: list[Any]) -> Callable[..., Any]:
    if op.name() == "prims::fma":  # Dynamo defines it only once an optimizer is compiled
        return lambda a, b, c: a * b + c
    name = op.overloadpacket.__name__
    single = op.name().startswith("aten::_foreach_") and getattr(aten, name.removeprefix("_foreach_"), None)
    if single and any(torch.Tag.pointwise in each.tags for each in overloads_of(single)):
        return partial(_for_each, single)
    # A composite's C++ definition is what eager runs, so it comes before the Python table. But many take fixed sizes.
    if any(is_symbolic(each[0] if isinstance(each, tuple) else each) for each in layouts) and op in _torch_table():
        return _torch_table()[op]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    if is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return lambda *args, **kwargs: op._op_dk(composite, *args, **kwargs)
    if op in _torch_table():
        return _torch_table()[op]
    raise UnsupportedError("")


class Decomposer:
    """Traces each op once for each set of argument types."""

    def __init__(self) -> None:
        self._graphs: dict[str, torch.fx.GraphModule] = {}

    def __call__(self, node: torch.fx.Node, op: OpOverload) -> tuple[torch.fx.GraphModule, list[torch.fx.Node]]:
        """A graph of simpler ops that stands for the op at this node, and the nodes to pass it."""
        leaves, tree = pytree.tree_flatten((node.args, dict(node.kwargs)))
        operands, layouts = [], list[Any]()
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, torch.fx.Node):
                continue
            if isinstance(example := leaf.meta.get("val"), torch.Tensor):
                layouts.append((read_sizes(example.shape), read_sizes(example.stride()), example.dtype))
            elif not is_size(example):
                raise UnsupportedError("an argument is a number that depends on a tensor's values")
            elif is_symbolic(size := read_size(example)):
                layouts.append(size)
            else:
                leaves[position] = size
                continue
            operands.append(leaf)
        key = repr((op, tree, layouts, [... if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]))
        if key not in self._graphs:
            with without_onednn() if op.overloadpacket is aten.lstm else nullcontext():
                graph = _trace(_definition(op, layouts), leaves, tree, layouts)
            is_its_own_composite = graph.graph.find_nodes(op="call_function", target=op)
            if is_its_own_composite and op in _torch_table():
                graph = _trace(_torch_table()[op], leaves, tree, layouts)
            self._graphs[key] = graph
        return self._graphs[key], operands


class _ParameterSymbols:
    """Symbols of a trace's own for our parameters, so that what it decides about them cannot change the export."""

    def __init__(self) -> None:
        self.environment, self._sizes, self._symbols = ShapeEnv(duck_shape=False), dict[str, Any](), dict[Any, Any]()

    def _parameter(self, name: str) -> Any:
        size, example = size_of(parameter(name)), in_force().ranges[name].example
        if name not in self._sizes and example > 1:
            symbol = self.environment.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
            self._sizes[name], self._symbols[symbol] = self.environment.create_symintnode(symbol, hint=example), size
        return self._sizes[name] if example > 1 else int(size)

    def _size(self, expression: Expression) -> Any:
        kind, operands, held = expression.data
        if not operands:
            return self._parameter(held) if kind == PARAMETER else held
        function: Any = {"min": torch.sym_min, "max": torch.sym_max}.get(kind) or OPERATORS[kind].fold
        return function(*map(self._size, operands))

    def example(self, layout: Any) -> Any:
        if is_symbolic(layout) and not isinstance(layout, tuple):
            return self._size(expression_of(layout))
        shape, strides = ([self._size(expression_of(size)) for size in sizes] for sizes in layout[:2])
        return torch.empty_strided(shape, strides, dtype=layout[2])

    def finish(self) -> None:
        if self._symbols:
            add_meanings(self.environment, self._symbols)
            for guard in self.environment.guards:
                in_force().assume(as_condition(guard.expr, self._symbols))


def trace_function(function: Callable[..., Any], layouts: list[Any]) -> torch.fx.GraphModule:
    """``layouts`` has each argument's shape, strides and type; or for a number, its symbolic size."""
    tracing = _ParameterSymbols()
    recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True, shape_env=tracing.environment), lifts=False)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            with recorder.fake_mode:
                examples = list(map(tracing.example, layouts))
            with recorder.recording(python_kernels=False):
                leaves, tree = pytree.tree_flatten(function(*map(recorder.placeholder, examples)))
            module = functionalize(recorder, [x for x in leaves if isinstance(x, (torch.Tensor, *SYMBOLIC))]).module
    except Exception as error:  # torch raises many kinds
        raise UnsupportedError(f"torch cannot decompose it: {str(error).partition(chr(10))[0]}") from error
    tracing.finish()
    output: Any = module.graph.output_node()
    nodes = iter(output.args[0])
    output.args = (tree.unflatten([next(nodes) if isinstance(x, (torch.Tensor, *SYMBOLIC)) else x for x in leaves]),)
    module.graph.eliminate_dead_code()
    return module


def _trace(definition: Callable[..., Any], leaves: list[Any], tree: Any, layouts: list[Any]) -> torch.fx.GraphModule:
    def call(*tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        filled = [next(rest) if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, tree)
        result = definition(*(list(arg) if isinstance(arg, list) else arg for arg in args), **kwargs)  # FX's are frozen
        return tuple(result) if isinstance(result, tuple) else result  # a named tuple would be traced as a call

    return trace_function(call, layouts)
