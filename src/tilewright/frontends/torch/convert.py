"""Turns an exported program into a TTIR module, with its weights left outside."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.optim.optimizer import register_optimizer_step_post_hook
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.dtypes import I64, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.parametric import parameter_sizes, parametric
from tilewright.frontends.torch.dynamic import Parameters
from tilewright.frontends.torch.export import TRACING, Exported, traced_inputs
from tilewright.frontends.torch.finders import Finder, still_tied, tied_route
from tilewright.frontends.torch.importer import WRAPPED, Importer, Missing
from tilewright.frontends.torch.symbols import as_condition, meaning, size_of, sizes_of
from tilewright.frontends.torch.table import spec_of_tensor
from tilewright.ir.functions import MAIN, argument_tag, make_function
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type
from tilewright.runtime.arrays import real_pairs
from tilewright.runtime.signature import Signature
from tilewright.runtime.structure import with_sizes
from tilewright.runtime.weights import TorchWeight, Weight, mark_changed

_PLACES_SHOWN = 3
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
        self._seeds: list[Tensor] = []

    @property
    def ops(self) -> list[Operation]:
        return list(self._block.ops)[:-1]

    def argument(self, name: str, spec: Spec, kind: ArgumentType) -> Tensor:
        """The seed stays the last."""
        value = self._block.insert_arg(tensor_type(*spec), len(self._block.args) - bool(self._seeds))
        self.tags[value] = argument_tag(name, kind)
        return Tensor(value)

    def _fresh_seed(self) -> Tensor:
        seeds = self._seeds
        seeds.append(seeds[-1] + _SEED_STEP if seeds else self.argument("seed", Spec((), I64), ArgumentType.INPUT))
        return seeds[-1]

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
        signature = replace(signature, writes=written, seeded=bool(self._seeds))
        return Imported(ModuleOp([function]), signature, tuple(weights))


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for parameter in (each for group in optimizer.param_groups if group.get("fused") for each in group["params"]):
        mark_changed(parameter)


register_optimizer_step_post_hook(_after_step)  # a fused optimizer leaves the version counters as they were


def _assign(root: Any, target: str, tensor: torch.Tensor) -> None:
    path, _, name = target.rpartition(".")
    setattr(root.get_submodule(path), name, tensor)


def _requirements(parameters: Parameters, symbols: Mapping[Any, Any]) -> Iterator[Expression]:
    """What the trace took for granted beyond the ranges."""
    environment = parameters.environment
    asserted = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    for guard in (*environment.guards, *asserted):
        if (holds := environment.replace(guard.expr)).free_symbols <= symbols.keys():
            yield as_condition(holds, symbols)


def convert(exported: Exported) -> Imported:
    """Where the shapes are dynamic, it gives parametric TTIR."""
    parameters = exported.parameters

    def at(sizes: Mapping[str, Any]) -> Imported:
        for size in sizes.values():
            bool(size)  # torch has taken it not to be 0, and with that assumed our formulas simplify as its own did
        with meaning({parameters.environment: {each: sizes[name] for each, (name, _) in parameters.symbols.items()}}):
            return _convert(exported)

    def again(sizes: Mapping[str, int]) -> Imported:
        with TRACING:
            return at(sizes)

    if not parameters.symbols:
        return at({})
    assumptions, sizes = Assumptions(parameters.ranges), parameter_sizes(parameters.ranges)
    with assuming(assumptions):
        symbols = {each: sizes[name] for each, (name, _) in parameters.symbols.items()}
        for holds in _requirements(parameters, symbols):
            assumptions.require(holds, "the model was traced on that condition")
        with meaning({parameters.environment: symbols}):
            shapes = [sizes_of(x.shape) for x in traced_inputs(exported.program, exported.signature).values()]
    return parametric(assumptions, at, again, shapes, exported.signature.inputs)


def _convert(exported: Exported) -> Imported:
    program, signature = exported.program, exported.signature
    specs = {name: spec_of_tensor(x) for name, x in traced_inputs(program, signature).items()}
    signature = replace(
        signature,
        inputs=tuple(replace(each, shape=specs[each.name].shape) for each in signature.inputs),
        results=with_sizes(signature.results, lambda size: ["size" if is_symbolic(n := size_of(size)) else "value", n]),
    )
    entry = Entry()
    argument = entry.argument

    inputs = iter([argument(each.name, each._spec, ArgumentType.INPUT) for each in signature.inputs])
    outputs = program.graph_signature.output_specs
    written = [spec.target for spec in outputs if spec.kind != OutputKind.USER_OUTPUT]
    weights: list[TorchWeight] = []
    tied: dict[int, Tensor] = {}
    finders: dict[int, list[Finder]] = {}
    by_name: dict[str | None, Tensor] = {}
    for target in (spec.target for spec in program.graph_signature.input_specs if isinstance(spec.arg, TensorArgument)):
        if target:
            finders.setdefault(id((find := Finder.of(exported, target))()), []).append(find)
    values: list[Any] = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        value = None
        if not isinstance(spec.arg, TensorArgument):
            value = getattr(spec.arg, "value", None)
        elif spec.kind == InputKind.USER_INPUT:
            value = by_name[spec.arg.name] = next(inputs)
        elif spec.target and (node.users or spec.target in written):
            find, name = Finder.of(exported, spec.target), spec.target.removeprefix(f"{WRAPPED}.")
            if not exported.assigned.get(spec.target, True):
                raise UnsupportedError(
                    f"the model reads {name} and then assigns it, which a program cannot repeat\n"
                    "  hint: state must be a buffer (register_buffer) that keeps its shape and type"
                )
            if id(find()) not in tied:
                assign = partial(_assign, exported.root, spec.target) if spec.target in exported.assigned else None
                try:
                    weights.append(
                        TorchWeight(
                            name,
                            spec_of_tensor(real_pairs(find())),
                            partial(still_tied, names := finders[id(find())]),
                            assign,
                            partial(tied_route, names),
                        )
                    )
                except UnsupportedError as reason:
                    raise UnsupportedError(f"the weight {name} cannot be compiled: {reason}") from None
                # What the model writes is state, and differs from call to call as an input does.
                kind = ArgumentType.INPUT if spec.target in written else ArgumentType.PARAMETER
                tied[id(find())] = argument(name, weights[-1].spec, kind)
            value = by_name[spec.target] = tied[id(find())]
        values.append(value)

    results = entry.run(program.graph_module, values)
    paired = list(zip(outputs, results, strict=True))
    returned = [value for spec, value in paired if spec.kind == OutputKind.USER_OUTPUT and isinstance(value, Tensor)]
    writes = [(by_name[spec.target], value) for spec, value in paired if spec.target in by_name]
    return entry.finish(signature, returned, writes, weights)
