"""The pass from loop nests to the real dialect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import F64, I64, INDEX, Shape
from tilewright.errors import UnsupportedError
from tilewright.graph.paths import chosen_for, require_paths
from tilewright.ir.definition import decode
from tilewright.ir.functions import NAME, entries, functions, is_entry, tags_of
from tilewright.ir.locations import at, first_path
from tilewright.ir.passes import Pass
from tilewright.loops.affine import Affine, variable, variables
from tilewright.loops.expr import (
    CONSTANT,
    GUARD,
    LOAD,
    Array,
    Expr,
    Storage,
    affines,
    constant,
    guard,
    loads,
    make,
    replaced,
    rewrite,
    substitute,
    walk,
)
from tilewright.loops.flow_op import NESTS, flow_of
from tilewright.loops.nest import Call, Flow, Nest, new_array, weight_only
from tilewright.options import ByPath
from tilewright.runtime.arrays import Array as Values
from tilewright.targets.verilog.formats import parse_format
from tilewright.targets.verilog.logic.names import Names, word
from tilewright.targets.verilog.real.expressions import LOOKUP, Recovery, as_real, check_supported, combiner_of
from tilewright.targets.verilog.real.fusion import Group, fuse, without_views
from tilewright.targets.verilog.real.host import compiled
from tilewright.targets.verilog.real.items import split
from tilewright.targets.verilog.real.kernels import REAL, SUM, TOTAL, Fold, Formulas, Kernel, Tensor, hold

MOST_COEFFICIENTS, MOST_STORED, MOST_POINTS = 1 << 22, 1 << 18, 1 << 28
_SMALLER = "compile fewer layers, or an example with a shorter sequence or a smaller image"


def _with_own_results(flow: Flow, static: set[Storage]) -> Flow:
    """Each comes from a nest of its own, which runs in the hardware."""
    made, steps, results = {x for step in flow.steps for x in step.writes} - static, [*flow.steps], []
    for array in flow.results:
        if not array.size:
            raise UnsupportedError("an empty result has no hardware form")
        results.append(array if array.storage in made else new_array(array.shape, array.dtype))
        steps += [] if array.storage in made else [Nest(results[-1], array.at(*variables(array.shape)))]
        made.discard(array.storage)
    return replace(flow, steps=steps, results=results)


class _Coefficients:
    """Takes out of formulas all that no input changes, as nests for the host."""

    def __init__(self, static: set[Storage]) -> None:
        self.nests: dict[Expr, Nest] = {}
        self._is_static: Any = cache(
            lambda x: (
                x.op != TOTAL and (x.op != LOAD or x.data.array.storage in static) and all(map(self._is_static, x.args))
            )
        )

    def _table(self, body: Expr, extents: Shape, nest: Nest) -> Expr:
        dims = sorted({dim for index in affines(body) for dim in index.variables})
        shape = tuple(extents[dim] for dim in dims)
        own = substitute(body, dict(zip(dims, variables(shape), strict=True)))
        table = self.nests.setdefault(own, Nest(new_array(shape, body.dtype), own, location=nest.location))
        return table.result.at(*(variable(dim, extents[dim]) for dim in dims))

    def taken_from(self, nest: Nest) -> Nest:
        @cache
        def visit(x: Expr, tests: tuple[Affine, ...]) -> Expr:
            if x.op == CONSTANT:
                return x
            if self._is_static(x):
                for margin in tests if loads(x) else ():  # it must not read where it would not have
                    x = guard(margin, x, constant(0, x.dtype))
                return self._table(x.to(I64) if x.dtype is INDEX else x, nest.extents, nest).to(x.dtype)
            if x.op == LOAD and not all(map(self._is_static, x.args)):
                raise UnsupportedError(f"{LOOKUP} has no hardware form{at(nest.location)}")
            if x.op == GUARD:
                return guard(x.data, visit(x.args[0], (*tests, x.data)), visit(x.args[1], (*tests, -1 - x.data)))
            return make(x.op, tuple(visit(arg, tests) for arg in x.args), x.dtype, x.data)

        return replace(nest, body=visit(nest.body, ()))


def _require_small(groups: Sequence[Group], inputs: Sequence[Storage], coefficients: int) -> None:
    stored = sum(each.size for each in (*inputs, *(group.formula.result.storage for group in groups)))
    points = sum((group.fold or group.formula).points for group in groups)
    sizes = (
        (coefficients, MOST_COEFFICIENTS, "weights"),
        (stored, MOST_STORED, "values on the chip"),
        (points, MOST_POINTS, "operations"),
    )
    for count, most, what in sizes:
        if count > most:
            raise UnsupportedError(f"one item needs {count:,} {what}, and the limit is {most:,}\n  hint: {_SMALLER}")


def _kernel(name: str, formula: Nest, fold: Nest | None) -> Kernel:
    body, total, start = formula.body, make(TOTAL, (), F64), None
    users = [x for x in walk(body) if total in x.args]
    if fold and fold.combiner == "arith.addf" and len(users) == 1 and users[0].op == "arith.addf":
        other = users[0].args[users[0].args[0] is total]
        body, start = (replaced(body, users[0], total), other) if other.op in (LOAD, CONSTANT) else (body, None)
    finish = Recovery([body]).real(body)
    if fold is None or fold.combiner is None:
        return Kernel(name, formula.location, formula.result, finish, None)
    terms, combiner = Recovery([fold.body]), combiner_of(fold.combiner)
    factors = terms.factors(fold.body) if combiner == SUM else (terms.real(fold.body),)
    return Kernel(name, formula.location, formula.result, finish, Fold(combiner, fold.reduction, factors, start))


def _exact_nests(formula: Nest, fold: Nest | None) -> Iterator[Nest]:
    if fold:
        yield replace(fold, result=(totals := new_array(fold.shape, fold.body.dtype)))
        formula = replace(
            formula, body=replaced(formula.body, make(TOTAL, (), totals.dtype), totals.at(*variables(fold.shape)))
        )
    yield formula


def _name_of(group: Group) -> str:
    path = first_path(group.formula.location)
    kind = combiner_of(group.fold.combiner).partition(".")[2] if group.fold and group.fold.combiner else "map"
    return word(f"{path}.{kind}", "layer")


class RecoverReals(Pass):
    """Fuses nests into kernels of real formulas, for one item of the batch. The host works out their coefficients."""

    name = "recover-reals"
    takes = NESTS
    gives = REAL
    #: By their positions. Any other argument is an input.
    weights: Mapping[int, Values] = field(default_factory=dict)
    activation_dtype: ByPath = None
    weight_dtype: ByPath = None
    #: How many elements of an elementwise model make an item.
    together: int = 1

    def apply(self, module: ModuleOp) -> None:
        main = entries(module)[0]
        flow, tags = without_views(flow_of(main)), tags_of(main)
        names = {
            x.storage: decode(tag[NAME]) if NAME in tag else "" for x, tag in zip(flow.arguments, tags, strict=True)
        }
        weights = [flow.arguments[position] for position in self.weights]
        static = weight_only(flow, {each.storage for each in weights})
        flow = _with_own_results(flow, static)
        steps = [step for step in flow.steps if not static.issuperset([*step.reads, *step.writes])]
        for call in (step for step in steps if isinstance(step, Call)):
            what = call.callee.partition("_")[0].replace("assert", "a check at run time")
            raise UnsupportedError(f"{what} has no hardware form{at(call.location)}")
        nests = [step for step in steps if isinstance(step, Nest)]
        used = {x for nest in nests for x in nest.reads} - static
        if not (inputs := {n: x.storage for n, x in enumerate(flow.arguments) if x.storage in used}):
            raise UnsupportedError("no result depends on an input, so there is no hardware to build")
        for option in "activation_dtype", "weight_dtype":
            require_paths(option, getattr(self, option), flow.steps)  # type: ignore[arg-type]
        floats = [x.dtype for x in (*inputs.values(), *(x.storage for x in flow.results)) if x.dtype.is_float]

        def wanted(nest: Any, *, is_weight: bool = False) -> Any:
            own = chosen_for(nest, self.activation_dtype, floats[0].name if floats else "f32")
            return parse_format("a format", chosen_for(nest, self.weight_dtype, own) if is_weight else own)

        items = split(nests, static, 1 if any(nest.combiner for nest in nests) else self.together)
        outputs, inputs = (
            [items.storage(x.storage) for x in flow.results],
            {n: items.storage(x) for n, x in inputs.items()},
        )
        taken = _Coefficients(static)
        groups = [Group(*(x and taken.taken_from(x) for x in group)) for group in fuse(items.nests, outputs, wanted)]  # type: ignore[arg-type]
        tables = list(taken.nests.values())
        _require_small(groups, [*inputs.values()], sum(nest.result.size for nest in tables))
        early = [step for step in flow.steps if static.issuperset([*step.reads, *step.writes])]
        on_host = Flow(weights, [], [nest.result for nest in tables], flow.constants).with_steps([*early, *tables])
        callees = [each.clone() for each in functions(module) if not is_entry(each)]
        values = compiled(on_host, callees)(list(self.weights.values())) if tables else []
        sources = {x.storage: names[x.storage] or "weight" for x in weights}
        for step in on_host.steps:
            sources |= {x: sources[y] for x in step.writes for y in reversed(step.reads) if y in sources}
        twin = cache(lambda old: Storage(old.size, F64) if old.dtype.is_float else old)
        fresh, tensors, scalars = Names().fresh, dict[Storage, Tensor](), dict[Storage, Expr]()
        for nest, array in zip(tables, values, strict=True):
            storage, source = twin(nest.result.storage), sources.get(nest.result.storage)
            if storage.size == 1 and not source:
                scalars[storage] = constant(array.astype(storage.dtype.numpy).item(), storage.dtype)
            else:
                name = fresh(word(source or "constant", "weight"))
                tensors[storage] = Tensor(
                    name, wanted(nest, is_weight=bool(source)), array.astype(storage.dtype.numpy).ravel()
                )

        def real(x: Expr) -> Expr:
            if x.op != LOAD:
                return as_real(x)
            return scalars.get(storage := twin(x.data.array.storage)) or storage.flat.at_offset(x.data.offset, *x.args)

        def retyped(nest: Nest) -> Nest:
            try:
                check_supported(body := rewrite(nest.body, real))
            except UnsupportedError as error:
                raise UnsupportedError(f"{error}{at(nest.location)}") from None
            return replace(nest, result=Array(twin(nest.result.storage), nest.shape), body=body)

        kernels, exact = list[Kernel](), list[Nest]()
        for group in groups:
            formula, fold = retyped(group.formula), group.fold and retyped(group.fold)
            kernels.append(kernel := _kernel(fresh(_name_of(group)), formula, fold))
            tensors[kernel.result.storage] = Tensor(kernel.name, wanted(fold or formula))
            exact += _exact_nests(formula, fold)
        for position, storage in inputs.items():
            reader = next((x.result.storage for x in kernels if twin(storage) in x.reads), kernels[0].result.storage)
            tensors[twin(storage)] = Tensor(names[flow.arguments[position].storage], tensors[reader].wanted)
        given = {position: twin(storage) for position, storage in inputs.items()}
        hold(module, Formulas(items.items, given, kernels, list(map(twin, outputs)), tensors, exact))
