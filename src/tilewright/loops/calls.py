"""A `Flow` of calls as ordinary ops on tensors, and back. Passes that know no nests, such as const-eval, take those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.dialects.builtin import UnrealizedConversionCastOp as Cast
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.dtypes import I64
from tilewright.ir.definition import decode
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import make_function
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.types import dense_attribute, spec_of, tensor_type
from tilewright.loops.expr import Array, Storage, Window
from tilewright.loops.nest import Call, Flow, Nest, Step, new_array


def array_type(array: Array) -> TensorType[Any]:
    return tensor_type(array.shape, array.dtype)


class CallWriter:
    def __init__(self, flow: Flow) -> None:
        self._flow, self.block = flow, Block(arg_types=map(array_type, flow.arguments))
        self._defined: dict[Storage, SSAValue] = {}
        self._views: dict[object, SSAValue] = {}
        for array, argument in zip(flow.arguments, self.block.args, strict=True):
            self._define(array, argument)

    def _add(self, op: Operation) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def _define(self, array: Array, value: SSAValue) -> None:
        self._defined[array.storage] = self._views[array] = value

    def _constant(self, values: np.ndarray, type: Attribute) -> SSAValue:
        properties = {"value": dense_attribute(values, type)}
        return self._add(arith.ConstantOp.create(result_types=[type], properties=properties))

    def _empty(self, type: Attribute) -> SSAValue:
        return self._add(tensor.EmptyOp.create(result_types=[type]))

    def value(self, array: Array) -> SSAValue:
        if array in self._views:
            return self._views[array]
        if array.storage in self._defined and is_symbolic(array.shape):  # the type has the shape's formula
            self._views[array] = self._add(Cast.get([self._defined[array.storage]], [array_type(array)]))
        elif array.storage in self._defined:
            if array.shape not in self._views:
                sizes = np.array(array.shape, np.int64)
                self._views[array.shape] = self._constant(sizes, tensor_type(sizes.shape, I64))
            operands = [self._defined[array.storage], self._views[array.shape]]
            self._views[array] = self._add(tensor.ReshapeOp.create(operands=operands, result_types=[array_type(array)]))
        elif array.storage in self._flow.constants:
            self._define(array, self._constant(self._flow.constants[array.storage], array_type(array)))
        else:
            self._define(array, self._empty(array_type(array)))
        return self._views[array]

    def _window(self, window: Window) -> SSAValue:
        storage, start, size = window
        whole = self.value(storage.flat)
        if size == storage.size:
            return whole
        return self._add(tensor.ExtractSliceOp(whole, [start], [size], [1], tensor_type((size,), storage.dtype)))

    def _step(self, step: Step) -> None:
        assert isinstance(step, Call)
        types = [array_type(storage.flat) for storage in step.results]
        self.block.add_op(op := func.CallOp(step.callee, list(map(self._window, step.operands)), types))
        op.location = step.location
        for storage, result in zip(step.results, op.results, strict=True):
            self._define(storage.flat, result)

    def function(self, name: str, *, public: bool = False, tags: Sequence[Mapping[str, Attribute]] = ()) -> func.FuncOp:
        for step in self._flow.steps:
            self._step(step)
        return make_function(name, self.block, list(map(self.value, self._flow.results)), public=public, tags=tags)


def _no_nests(op: Operation, arrays: Mapping[SSAValue, Array]) -> Nest | None:
    raise ValueError("cannot be among a function's calls")


def _is_data(constant: arith.ConstantOp) -> bool:
    """The others are the start of a reduction, or the shape of a reshape."""
    uses = (use.index == 0 or not isinstance(use.operation, tensor.ReshapeOp) for use in constant.result.uses)
    return isinstance(constant.result.type, TensorType) and any(uses)


def read_calls(
    function: func.FuncOp, read_nest: Callable[[Operation, Mapping[SSAValue, Array]], Nest | None] = _no_nests
) -> Flow:
    """``read_nest`` is given each op of any other kind."""
    arrays: dict[SSAValue, Array] = {argument: new_array(*spec_of(argument)) for argument in function.args}
    arguments, windows, steps, constants = list(arrays.values()), dict[SSAValue, Window](), list[Step](), {}
    *ops, end = function.body.block.ops
    for op in ops:
        with blaming(op.name, op.location):
            if isinstance(op, tensor.EmptyOp):
                arrays[op.results[0]] = new_array(*spec_of(op.results[0]))
            elif isinstance(op, tensor.ReshapeOp | Cast):
                arrays[op.results[0]] = arrays[op.operands[0]].reshape(*spec_of(op.results[0]).shape)
            elif isinstance(op, tensor.ExtractSliceOp):
                (start,), (size,), (stride,) = map(decode, (op.static_offsets, op.static_sizes, op.static_strides))
                if stride != 1:
                    raise ValueError("must take elements that are side by side")
                windows[op.result] = Window(arrays[op.source].storage, start, size)
            elif isinstance(op, arith.ConstantOp):
                if _is_data(op):
                    array = arrays[op.result] = new_array(*spec_of(op.result))
                    constants[array.storage] = decode(op.value)
            elif isinstance(op, func.CallOp):
                operands = tuple(windows.get(value) or arrays[value].storage.whole for value in op.operands)
                arrays.update({result: new_array(*spec_of(result)) for result in op.results})
                results = tuple(arrays[result].storage for result in op.results)
                steps.append(Call(op.callee.string_value(), operands, results, op.location))
            elif nest := read_nest(op, arrays):
                steps.append(nest)
                arrays[op.results[0]] = nest.result
    with blaming(end.name, end.location):
        return Flow(arguments, steps, [arrays[operand] for operand in end.operands], constants)
