"""Builds a module with one entry point."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, StringAttr, SymbolRefAttr, UnitAttr, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import Number
from tilewright.ir.definition import INT32, INT32_ARRAY, INT32_LIST
from tilewright.ir.types import dtype_of, scalar_attribute
from tilewright.loops.scopes import Values
from tilewright.targets.vulkan.spirv.dialect import ENUMS, OPS, enum, parts, pointer, requirements

TRIPLE = builtin.VectorType(i32, [3])
#: The extension that each capability is from, if any.
_EXTENSIONS = {
    "StorageBuffer8BitAccess": "SPV_KHR_8bit_storage",
    "AtomicFloat32AddEXT": "SPV_EXT_shader_atomic_float_add",
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "VulkanMemoryModel": "SPV_KHR_vulkan_memory_model",
    **dict.fromkeys(("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE"), "SPV_KHR_float_controls"),
}


def _attribute(name: str, value: Any) -> Attribute:
    if name in ENUMS:
        return enum(name, value)
    if isinstance(value, Attribute | bool):
        return UnitAttr() if value is True else value  # type: ignore[return-value]
    return (
        StringAttr(value) if isinstance(value, str) else (INT32 if isinstance(value, int) else INT32_LIST).encode(value)
    )


def _create(
    name: str, operands: Sequence[SSAValue] = (), types: Any = (), parts: Mapping[str, Any] = {}, **given: Any
) -> Operation:
    attributes = {key: _attribute(key, x) for key, x in given.items() if x is not None and x is not False}
    return OPS[name].create(operands=operands, result_types=types, attributes=attributes, **parts)


class ModuleBuilder:
    def __init__(self, name: str) -> None:
        self._name, self._module, self._body = name, Block(), Block()
        self._block, self._first = self._body, dict[Any, SSAValue]()
        self.capabilities, self._inputs, self._modes = {"Shader"}, list[str](), dict[Any, None]()

    def op(self, name: str, type: Attribute | None, *operands: SSAValue, **attributes: Any) -> Any:
        """Gives its result, if it has a type."""
        self._block.add_op(op := _create(name, operands, [type] if type else [], **attributes))
        return op.results[0] if type else None

    def _at_start(self, key: Any, name: str, type: Attribute, **attributes: Any) -> SSAValue:
        if key not in self._first:
            op, first = _create(name, (), [type], **attributes), self._body.first_op
            self._body.insert_op_before(op, first) if first else self._body.add_op(op)
            self._first[key] = op.results[0]
        return self._first[key]

    def constant(self, number: Number, type: Attribute = i32) -> SSAValue:
        value = scalar_attribute(number, dtype_of(type))
        return self._at_start((type, repr(number)), "Constant", type, value=value)

    def variable(self, name: str, type: Attribute, storage: str, **decorations: Any) -> SSAValue:
        """A global one, which is declared when it is first named."""
        if name not in self._first:
            self._module.add_op(_create("GlobalVariable", sym_name=name, type=pointer(type, storage), **decorations))
            self._inputs += [name] * (storage == "Input")
        return self._at_start(name, "mlir.addressof", pointer(type, storage), variable=SymbolRefAttr(name))

    def element(self, variable: SSAValue, type: Attribute, *indices: SSAValue | int) -> SSAValue:
        """A pointer to it."""
        steps = (self.constant(each) if isinstance(each, int) else each for each in indices)
        return self.op("AccessChain", pointer(type, parts(variable.type)[1]), variable, *steps)  # type: ignore[no-any-return]

    def mode(self, name: str, bits: int) -> None:
        self.capabilities.add(name)
        self._modes[name, bits] = None

    def _branch(self, *targets: Block, operands: Sequence[SSAValue] = ()) -> None:
        sizes = {"operandSegmentSizes": INT32_ARRAY.encode((1, 0, 0))} if len(targets) > 1 else {}
        name = "BranchConditional" if sizes else "Branch"
        self._block.add_op(_create(name, operands, (), {"successors": targets}, **sizes))

    def _close(
        self, name: str, outer: Block, blocks: list[Block], values: Sequence[SSAValue], **control: str
    ) -> Values:
        blocks[-1].add_op(_create("mlir.merge", values))
        outer.add_op(op := _create(name, (), [x.type for x in values], {"regions": [Region(blocks)]}, **control))
        self._block = outer
        return list(op.results)

    @contextmanager
    def when(self, condition: SSAValue) -> Iterator[None]:
        outer, (self._block, then, merge) = self._block, (blocks := [Block(), Block(), Block()])
        self._branch(then, merge, operands=[condition])
        self._block = then
        yield
        self._branch(merge)
        self._close("mlir.selection", outer, blocks, (), selection_control="None")

    def loop(self, starts: Values, goes_on: Callable[[Values], SSAValue], step: Callable[[Values], Values]) -> Values:
        outer, blocks = (
            self._block,
            [Block(), Block(arg_types=[each.type for each in starts]), Block(), Block(), Block()],
        )
        self._block, header, body, back, merge = blocks
        self._branch(header, operands=starts)
        self._block, carried = header, list[SSAValue](header.args)
        self._branch(body, merge, operands=[goes_on(carried)])
        self._block = body
        following = step(carried)
        self._branch(back)
        self._block = back
        self._branch(header, operands=following)
        return self._close("mlir.loop", outer, blocks, carried, loop_control="None")

    def finish(self) -> Operation:
        """The size of a workgroup is the specialization constant 0."""
        self.op("Return", None)
        sizes, own = ArrayAttr(map(SymbolRefAttr, ("threads", "one", "one"))), SymbolRefAttr(self._name)
        signature, body = builtin.FunctionType.from_lists([], []), {"regions": [Region(self._body)]}
        self._module.add_ops(
            [
                _create("SpecConstant", sym_name="threads", default_value=1, spec_id=0),
                _create("SpecConstant", sym_name="one", default_value=1),
                _create(
                    "SpecConstantComposite",
                    sym_name="workgroup_size",
                    type=TRIPLE,
                    constituents=sizes,
                    built_in="WorkgroupSize",
                ),
                _create("func", (), (), body, sym_name=self._name, function_type=signature, function_control="None"),
                _create(
                    "EntryPoint",
                    execution_model="GLCompute",
                    fn=own,
                    interface=ArrayAttr(map(SymbolRefAttr, self._inputs)),
                ),
                *(_create("ExecutionMode", fn=own, execution_mode=name, values=[bits]) for name, bits in self._modes),
            ]
        )
        needs = requirements(self.capabilities, {_EXTENSIONS[each] for each in self.capabilities & _EXTENSIONS.keys()})
        models = {
            "addressing_model": "Logical",
            "memory_model": "Vulkan" if "VulkanMemoryModel" in self.capabilities else "GLSL450",
        }
        return _create("module", (), (), {"regions": [Region(self._module)]}, vce_triple=needs, **models)
