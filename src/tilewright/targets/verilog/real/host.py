"""What the CPU works out while hardware is built: coefficients, the values of functions, and results in f64."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import F64
from tilewright.ir.functions import MAIN
from tilewright.loops.affine import variable, variables
from tilewright.loops.expr import LOAD, Array, Expr, Storage, make, replaced, rewrite, substitute
from tilewright.loops.flow_op import flow_function
from tilewright.loops.nest import Flow, Nest, new_array
from tilewright.runtime.arrays import Array as Values
from tilewright.targets.cpu.host import on_host
from tilewright.targets.verilog.real.kernels import ARGUMENT, Formulas

_AT_ONCE = 1024


def compiled(flow: Flow, callees: Sequence[func.FuncOp] = ()) -> Callable[[Sequence[Values]], Sequence[Values]]:
    run = on_host(ModuleOp([flow_function(flow, MAIN, public=True), *callees]), 1, after="linalg")
    return lambda arrays: [each.copy() for each in run(dict(enumerate(map(np.ascontiguousarray, arrays))), {})]


@lru_cache(maxsize=64)
def function_of(body: Expr) -> Callable[[Values], Values]:
    """For a formula of `ARGUMENT`, on a flat array of f64."""
    given, result = (new_array((_AT_ONCE,), F64) for _ in range(2))
    run = compiled(
        Flow(
            [given], [Nest(result, replaced(body, make(ARGUMENT, (), F64), given.at(variable(0, _AT_ONCE))))], [result]
        )
    )

    def evaluate(x: Values) -> Values:
        pieces = np.resize(x, (-(-len(x) // _AT_ONCE), _AT_ONCE))
        return np.concatenate([run([each])[0] for each in pieces])[: len(x)]

    return evaluate


def exact_values(formulas: Formulas, inputs: Mapping[int, Values], wanted: Sequence[Storage]) -> Sequence[Values]:
    """In f64, with the weights as the model has them. Each input and each of the results has a row for each item."""

    def twin(storage: Storage) -> Storage:
        return formulas.twins.get(storage, storage)

    items = len(next(iter(inputs.values())))
    fixed = {twin(x): each.values for x, each in formulas.tensors.items() if each.values is not None}
    whole = cache(lambda old: old if old in fixed else Storage(old.size * items, old.dtype))

    def of_item(x: Expr) -> Expr:
        if x.op != LOAD or (storage := x.data.array.storage) in fixed:
            return x
        return whole(storage).flat.at_offset(x.data.offset + variable(0, items) * storage.size, *x.args)

    def batched(nest: Nest) -> Nest:
        body = rewrite(substitute(nest.body, dict(enumerate(variables(nest.extents, 1)))), of_item)
        return replace(nest, result=Array(whole(nest.result.storage), (items, *nest.shape)), body=body)

    given = {whole(twin(storage)): inputs[position] for position, storage in formulas.inputs.items()} | fixed
    flow = Flow([each.flat for each in given], [], [whole(twin(each)).flat for each in wanted])
    run = compiled(flow.with_steps(list(map(batched, formulas.exact))))
    return [each.reshape(items, -1) for each in run([x.astype(storage.dtype.numpy) for storage, x in given.items()])]
