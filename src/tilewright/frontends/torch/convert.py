"""Turns a traced model into a TTIR module, with its weights left outside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.dtypes import I64, Spec
from tilewright.errors import SmallSizeError, UnsupportedError, broken_condition
from tilewright.frontends.imported import Imported
from tilewright.frontends.parametric import parameter_sizes, parametric
from tilewright.frontends.torch.dynamic import Parameters
from tilewright.frontends.torch.importer import Importer, Missing
from tilewright.frontends.torch.one_thread import TRACING
from tilewright.frontends.torch.recorder import GENERATOR
from tilewright.frontends.torch.sparse.formulas import FORMULAS
from tilewright.frontends.torch.sparse.stand_ins import FORMAT
from tilewright.frontends.torch.symbols import as_condition, evaluate, read_size, read_sizes, using_meanings
from tilewright.frontends.torch.table import spec_of_tensor
from tilewright.frontends.torch.trace import Held, Traced
from tilewright.ir.functions import MAIN, argument_tag, make_function
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type
from tilewright.runtime.arrays import real_pairs
from tilewright.runtime.signature import Signature, seed_name
from tilewright.runtime.structure import count, with_sizes
from tilewright.runtime.weights import LiveWeight, Weight

_PLACES_SHOWN = 3
_TRACED_SO = "the model was traced on that condition"
_SEED_STEP = 0x632BE59BD9B4E019  # any large odd number keeps the ops' streams apart


class MissingOpsError(UnsupportedError):
    """Lists every op that the model needs and the compiler lacks."""

    def __init__(self, missing: list[Missing]) -> None:
        self.missing = missing
        by_op: dict[Any, list[str]] = {}
        for each in missing:
            by_op.setdefault(each.node.target, []).append(str(each))
        lines = []
        for places in by_op.values():
            distinct = list(dict.fromkeys(places))
            lines += distinct[:_PLACES_SHOWN]
            if len(distinct) > _PLACES_SHOWN:
                lines.append(f"  and in {len(distinct) - _PLACES_SHOWN} more places")
        super().__init__(
            "\n  ".join([f"the model needs {len(by_op)} op{'s' * (len(by_op) > 1)} that cannot be compiled:", *lines])
            + '\n  hint: torch.compile(model, backend="tilewright") runs these eagerly and compiles the rest'
        )


class Entry:
    """The function that a model becomes, while it is built."""

    def __init__(self) -> None:
        self._block = Block([end := func.ReturnOp()])
        self.end, self.tags = end, dict[SSAValue, dict[str, Attribute]]()
        #: The last seed that came of each torch generator. None is the default one.
        self._seeds: dict[Any, Tensor] = {}

    @property
    def ops(self) -> list[Operation]:
        return list(self._block.ops)[:-1]

    def argument(self, name: str, spec: Spec, kind: ArgumentType) -> Tensor:
        """Adds an argument, in front of the random seeds, which must stay last."""
        return self._argument(len(self._block.args) - len(self._seeds), name, spec, kind)

    def _argument(self, position: int, name: str, spec: Spec, kind: ArgumentType) -> Tensor:
        value = self._block.insert_arg(tensor_type(*spec), position)
        self.tags[value] = argument_tag(name, kind)
        return Tensor(value)

    def _fresh_seed(self, node: torch.fx.Node) -> Tensor:
        seeds, generator = self._seeds, node.meta.get(GENERATOR)
        if generator in seeds:
            seeds[generator] += _SEED_STEP
        else:
            name = seed_name(len(seeds))
            seeds[generator] = self._argument(len(self._block.args), name, Spec((), I64), ArgumentType.INPUT)
        return seeds[generator]

    def run(self, graph: torch.fx.GraphModule, values: Sequence[Any]) -> Any:
        importer = Importer(self.end, self._fresh_seed)
        results = importer.run(graph, values)
        if importer.missing:
            raise MissingOpsError(importer.missing)
        return results

    def finish(
        self,
        signature: Signature,
        results: Sequence[Tensor],
        writes: Sequence[tuple[Tensor, Tensor]],
        weights: Sequence[Weight],
    ) -> Imported:
        """``writes`` has arguments, each with its new value."""
        with building(self.end, UNKNOWN_LOC):
            results = [*results, *(value.to(target.dtype).expand(*target.shape) for target, value in writes)]
        self.end.detach()
        positions, tags = {x: n for n, x in enumerate(self._block.args)}, [self.tags[x] for x in self._block.args]
        function = make_function(MAIN, self._block, [x.value for x in results], public=True, tags=tags)
        written = tuple(positions[target.value] for target, _ in writes)  # type: ignore[index]
        signature = replace(signature, writes=written, seeded=len(self._seeds), generators=tuple(self._seeds))
        return Imported(ModuleOp([function]), signature, tuple(weights))


def _conditions(parameters: Parameters) -> Iterator[tuple[Any, str]]:
    """What the trace took for granted of the sizes, beyond their ranges; each with its reason."""
    environment = parameters.environment
    asserted = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    guards, seen = [guard.expr for guard in (*environment.guards, *asserted)], set()
    for expressions, reason in (guards, _TRACED_SO), (parameters.branches, SmallSizeError.REASON):
        for holds in map(environment.replace, expressions):
            if holds.free_symbols <= parameters.symbols.keys() and holds not in seen:
                seen.add(holds)
                is_of_one = isinstance(holds, sympy.Ne) and holds.rhs == 1 and not holds.lhs.is_Symbol
                yield holds, SmallSizeError.REASON if is_of_one else reason


def convert(traced: Traced, build: Callable[[Traced], Imported] | None = None) -> Imported:
    """Where the shapes are dynamic, it gives parametric TTIR. ``build`` takes the place of the usual import."""
    imported = _at_any_sizes(traced, build)
    if not any(node.target in FORMULAS for node in traced.module.graph.nodes):
        return imported
    from tilewright.frontends.sparse import outline_sparse  # it brings in the passes, which the code cache spares

    results: Any = traced.module.graph.output_node().args[0]
    formats = [getattr(node, "meta", {}).get(FORMAT) for node in results[: count(traced.signature.results)]]
    return outline_sparse(imported, formats)


def _at_any_sizes(traced: Traced, build: Callable[[Traced], Imported] | None) -> Imported:
    parameters = traced.parameters

    def symbols_for(sizes: Mapping[str, Any]) -> dict[Any, Any]:
        return {each: sizes[name] for each, (name, _) in parameters.symbols.items()}

    def at(sizes: Mapping[str, Any]) -> Imported:
        for size in sizes.values():
            bool(size)  # torch has taken it not to be 0, and with that assumed our formulas simplify as its own did
        with TRACING, using_meanings({parameters.environment: symbols_for(sizes)}):
            return (build or _convert)(traced)

    def again(sizes: Mapping[str, int]) -> Imported:
        """A condition that has no form among our expressions has only pinned the TTIR to the example."""
        for holds, reason in _conditions(parameters):
            if not evaluate(holds, symbols_for(sizes)):
                named = holds.subs({each: sympy.Symbol(name) for each, (name, _) in parameters.symbols.items()})
                given = ", ".join(f"{name} = {size:,}" for name, size in sizes.items())
                raise broken_condition(f"{named} is broken by {given}", reason)
        return at(sizes)

    if not parameters.symbols:
        return at({})
    assumptions = Assumptions(parameters.ranges)
    with assuming(assumptions):
        symbols = symbols_for(parameter_sizes(parameters.ranges))
        for holds, reason in _conditions(parameters):
            assumptions.require(as_condition(holds, symbols), reason)
        with using_meanings({parameters.environment: symbols}):
            shapes = [read_sizes(x.shape) for x in traced.inputs.values()]
    return parametric(assumptions, at, again, shapes, traced.signature.inputs)


def _pairs_of(find: Callable[[], Any]) -> Any:
    return real_pairs(find())


def weight_of(held: Held) -> LiveWeight:
    find = partial(_pairs_of, held.find) if held.tensor.is_complex() else held.find
    try:
        return LiveWeight(held.name, spec_of_tensor(real_pairs(held.tensor)), find, held.assign)
    except UnsupportedError as reason:
        raise UnsupportedError(f"the weight {held.name} cannot be compiled: {reason}") from None


def with_sizes_read(traced: Traced) -> Signature:
    """Its signature, with the sizes that torch's symbols stand for at the time."""
    signature, specs = traced.signature, {name: spec_of_tensor(x) for name, x in traced.inputs.items()}
    inputs = tuple(replace(each, shape=specs[each.name].shape) for each in signature.inputs)
    form = with_sizes(signature.results, lambda size: ["size" if is_symbolic(n := read_size(size)) else "value", n])
    return replace(signature, inputs=inputs, results=form)


def _convert(traced: Traced) -> Imported:
    signature, entry = with_sizes_read(traced), Entry()
    values = dict(enumerate(entry.argument(x.name, x._spec, ArgumentType.INPUT) for x in signature.inputs))
    weights = {position: weight_of(held) for position, held in traced.needed.items()}
    for position, weight in weights.items():
        # What the model writes is state, and differs from call to call as an input does.
        kind = ArgumentType.INPUT if position in signature.writes else ArgumentType.PARAMETER
        values[position] = entry.argument(weight.name, weight.spec, kind)
    results = entry.run(traced.module, list(map(values.get, range(len(signature.inputs) + len(traced.held)))))
    given = len(results) - len(signature.writes)
    writes = list(zip(map(values.__getitem__, signature.writes), results[given:], strict=True))
    return entry.finish(signature, results[:given], writes, list(weights.values()))
