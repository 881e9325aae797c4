"""The ops and types of SPIR-V, under upstream MLIR's names. ``numbers.json`` is from Khronos's grammar."""

from functools import cache
from typing import Any, NamedTuple

from xdsl import irdl
from xdsl.ir import Attribute, Data, Dialect, Operation, TypeAttribute


class Enum(NamedTuple):
    """A property of an op."""

    #: Its attribute's name, and the grammar's for its values.
    attribute: str
    kind: str
    #: Whether the binary form has it as a constant, and not as a literal.
    is_constant: bool = False


_SCOPE, _SEMANTICS = Enum("scope", "Scope", True), Enum("memory_semantics", "MemorySemantics", True)
ENUMS = {
    **dict.fromkeys(("execution_scope", "memory_scope"), _SCOPE),
    **dict.fromkeys(("semantics", "memory_semantics", "equal_semantics", "unequal_semantics"), _SEMANTICS),
    **dict.fromkeys(("memory_access", "memory_operand"), Enum("memory_access", "MemoryAccess")),
    "matrix_layout": Enum("coop_matrix_layout_khr", "CooperativeMatrixLayout", True),
    **{
        name: Enum(name, name.title().replace("_", ""))
        for name in ["addressing_model", "memory_model", "execution_model", "execution_mode"]
    },
    **{
        f"{name}_control": Enum(f"{name}_control", f"{name.title()}Control")
        for name in ("function", "loop", "selection")
    },
}
_PLAIN = """IAdd ISub IMul UDiv UMulExtended BitwiseAnd BitwiseOr BitwiseXor Not ShiftLeftLogical ShiftRightLogical
ShiftRightArithmetic IEqual INotEqual SLessThan SLessThanEqual SGreaterThan SGreaterThanEqual ULessThan ULessThanEqual
UGreaterThan UGreaterThanEqual FOrdEqual FUnordNotEqual FOrdLessThan FOrdLessThanEqual FOrdGreaterThan
FOrdGreaterThanEqual IsNan LogicalAnd LogicalOr LogicalNotEqual Select Bitcast FAdd FSub FMul FDiv FNegate
ConvertSToF ConvertUToF ConvertFToS
ConvertFToU FConvert UConvert CompositeConstruct AccessChain KHR.CooperativeMatrixMulAdd Return
GL.SMin GL.SMax GL.UMin GL.UMax GL.FMin GL.FMax GL.FAbs GL.Fma GL.Sqrt GL.Floor GL.Ceil"""
_ATOMICS = "AtomicIAdd AtomicSMax AtomicSMin AtomicUMax AtomicUMin AtomicAnd AtomicOr EXT.AtomicFAdd"
#: Each instruction, with the order of its binary form. A ``%`` is the next operand; those that are left go last.
INSTRUCTIONS = {
    **dict.fromkeys(_PLAIN.split(), ""),
    **dict.fromkeys(_ATOMICS.split(), "% memory_scope semantics"),
    "AtomicCompareExchange": "% memory_scope equal_semantics unequal_semantics",
    "Load": "% memory_access",
    "Store": "% % memory_access",
    "CompositeExtract": "% indices",
    "ControlBarrier": "execution_scope memory_scope memory_semantics",
    "GroupNonUniformShuffleXor": "execution_scope",
    "KHR.CooperativeMatrixLoad": "% matrix_layout % memory_operand",
    "KHR.CooperativeMatrixStore": "% % matrix_layout % memory_operand",
}
_STRUCTURE = """module func GlobalVariable SpecConstant SpecConstantComposite EntryPoint ExecutionMode Constant Branch
BranchConditional mlir.addressof mlir.loop mlir.selection mlir.merge"""
_ATTRIBUTES = {each.attribute for each in ENUMS.values()} | {"vce"}


class _Spelled(Data[tuple[Any, ...]]):
    """Its data are a format and the parts that go into it."""

    @classmethod
    def parse_parameter(cls, parser: Any) -> Any:
        parser.raise_error("the spirv dialect is only printed")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f"<{self.data[0].format(*self.data[1:])}>")


def _attribute(name: str, *bases: type) -> Any:
    return irdl.irdl_attr_definition(type(name, (_Spelled, *bases), {"name": f"spirv.{name}"}))


class _Loose(irdl.IRDLOperation):
    """Its builder knows its rules, and spirv-val checks them."""

    inputs, outputs = irdl.var_operand_def(), irdl.var_result_def()
    bodies, targets = irdl.var_region_def(), irdl.var_successor_def()


TYPES = {name: _attribute(name, TypeAttribute) for name in ("ptr", "array", "rtarray", "struct", "coopmatrix")}
ATTRIBUTES = {name: _attribute(name) for name in sorted(_ATTRIBUTES)}
OPS: dict[str, type[Operation]] = {
    name: irdl.irdl_op_definition(type(name.replace(".", "_"), (_Loose,), {"name": f"spirv.{name}"}))
    for name in (*INSTRUCTIONS, *_STRUCTURE.split())
}
SPIRV = Dialect("spirv", list(OPS.values()), [*TYPES.values(), *ATTRIBUTES.values()])


def short_name(each: Operation | Attribute) -> str:
    return each.name.removeprefix("spirv.")


def parts(attribute: Any) -> tuple[Any, ...]:
    return tuple(attribute.data[1:])


@cache
def _made(kind: type[_Spelled], *data: Any) -> Attribute:
    return kind(data)


def enum(name: str, value: str) -> Attribute:
    """For the property of that name. Flags are joined by ``|``."""
    return _made(ATTRIBUTES[ENUMS[name].attribute], "{}", value)


def requirements(capabilities: Any, extensions: Any) -> Attribute:
    return _made(
        ATTRIBUTES["vce"], "v1.3, [{}], [{}]", *(", ".join(sorted(each)) for each in (capabilities, extensions))
    )


def required(module: Operation) -> list[set[str]]:
    """Its capabilities and its extensions."""
    return [set(filter(None, each.split(", "))) for each in parts(module.attributes["vce_triple"])]


def pointer(pointee: Attribute, storage: str) -> Attribute:
    return _made(TYPES["ptr"], "{}, {}", pointee, storage)


def array(count: int, element: Attribute) -> Attribute:
    return _made(TYPES["array"], "{} x {}", count, element)


def runtime_array(element: Attribute, stride: int) -> Attribute:
    return _made(TYPES["rtarray"], "{}, stride={}", element, stride)


def struct(*members: Attribute, is_block: bool = False) -> Attribute:
    """A block's members lie a word apart."""
    listed = ", ".join("{}" + f" [{4 * n}]" * is_block for n in range(len(members)))
    return _made(TYPES["struct"], f"({listed})" + ", Block" * is_block, *members)


def is_block(type: Any) -> bool:
    return bool(type.data[0].endswith("Block"))


def matrix(rows: int, columns: int, element: Attribute, use: str) -> Attribute:
    return _made(TYPES["coopmatrix"], "{}x{}x{}, Subgroup, {}", rows, columns, element, use)
