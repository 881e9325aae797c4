"""The TTKernel dialect: a program for a grid of Tensix cores. The calls that its threads make are in `metalium_calls`.

A program declares its tensors, buffers, semaphores and arguments as values, which its threads then use. A thread's
integers are ``arith`` on i32, and its control flow is ``scf``.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from xdsl import irdl
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, i32
from xdsl.ir import Attribute, Block, Dialect, Operation, ParametrizedAttribute, Region, SSAValue, TypeAttribute
from xdsl.traits import NoTerminator
from xdsl.utils.exceptions import VerifyException

from tilewright.ir.definition import FLAG, FLOAT32, INT64, INT64_ARRAY, TEXT, Setting, decode

READER, WRITER, COMPUTE, SINGLE = "reader", "writer", "compute", "single"
#: The three processors that each run a compute kernel, and do their own part of it.
UNPACK, MATH, PACK = TRISCS = "unpack", "math", "pack"
#: The signed predicates of ``arith.cmpi``, in order, as both Python and C++ spell them.
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


def _type(name: str) -> Any:
    return irdl.irdl_attr_definition(type(name, (ParametrizedAttribute, TypeAttribute), {"name": f"ttkernel.{name}"}))()


#: The kinds of operand.
TYPES: dict[str, Attribute] = {"int": i32} | {name: _type(name) for name in ("cb", "tensor", "noc_addr", "cell")}
#: The kinds of setting. A choice of words is spelled ``one|other``.
_SETTINGS: dict[str, Setting] = {"const": INT64, "consts": INT64_ARRAY, "float": FLOAT32, "flag": FLAG, "text": TEXT}


class Parameter(NamedTuple):
    name: str
    kind: str
    #: ``?`` if it may be left out, and ``*`` if it takes any number. Only the last operand can have either.
    arity: str = ""

    @property
    def choices(self) -> list[str]:
        return self.kind.split("|") if "|" in self.kind else []


class Op(irdl.IRDLOperation):
    """An op made by `define`."""

    PARAMETERS: ClassVar[tuple[Parameter, ...]]
    RESULT: ClassVar[str | None]
    #: For a call: the threads that have a part in it, and what it does.
    THREADS: ClassVar[tuple[str, ...]] = ()
    SUMMARY: ClassVar[str] = ""

    @classmethod
    def word(cls) -> str:
        return cls.name.removeprefix("ttkernel.")

    @classmethod
    def make(cls, *arguments: Any, location: LocationAttr = UNKNOWN_LOC) -> "Op":
        """From a value for each operand and plain Python for each setting, in the order of the row."""
        operands, properties = list[SSAValue](), dict[str, Attribute]()
        for (name, kind, count), given in zip(cls.PARAMETERS, arguments, strict=True):
            if kind not in TYPES:
                properties[name] = _SETTINGS.get(kind, TEXT).encode(given)
            elif given is not None:
                operands += given if count == "*" else [given]
        types = [TYPES[cls.RESULT]] if cls.RESULT else []
        regions = [Region(Block()) for _ in cls.get_irdl_definition().regions]
        return cls.create(
            operands=operands, result_types=types, properties=properties, regions=regions, location=location
        )

    @property
    def settings(self) -> Mapping[str, Any]:
        return {name: decode(value) for name, value in self.properties.items()}

    @property
    def arguments(self) -> list[Any]:
        """Its operands and settings, in the order in which `make` takes them."""
        operands = iter(self.operands)
        return [
            self[name] if kind not in TYPES else list(operands) if count == "*" else next(operands, None)
            for name, kind, count in self.PARAMETERS
        ]

    def __getitem__(self, name: str) -> Any:
        if name in self.properties:
            return decode(self.properties[name])
        return self.arguments[[each.name for each in self.PARAMETERS].index(name)]

    @property
    def block(self) -> Block:
        return self.regions[0].block

    def verify_(self) -> None:
        operands = [each for each in self.PARAMETERS if each.kind in TYPES]
        most = len(self.operands) if operands and operands[-1].arity == "*" else len(operands)
        if not sum(not each.arity for each in operands) <= len(self.operands) <= most:
            raise VerifyException(f"{self.name} takes the operands ({', '.join(each.name for each in operands)})")
        for position, operand in enumerate(self.operands):
            if operand.type != TYPES[(wanted := operands[min(position, len(operands) - 1)]).kind]:
                raise VerifyException(f"{self.name} needs {TYPES[wanted.kind]} for {wanted.name}")
        for each in self.PARAMETERS:
            if each.choices and self.settings[each.name] not in each.choices:
                raise VerifyException(f"{self.name} needs one of {', '.join(each.choices)} for {each.name}")
            if each.kind in _SETTINGS and not isinstance(self.settings[each.name], _PYTHON[each.kind]):
                raise VerifyException(f"{self.name} needs a {each.kind} for {each.name}")


_PYTHON: dict[str, type] = {"const": int, "consts": tuple, "float": float, "flag": bool, "text": str}
_OPS: list[type[Op]] = []


def define(row: str, threads: Sequence[str] = (), summary: str = "", *, region: bool = False) -> type[Op]:
    """``row`` reads like ``"get_write_ptr cb:cb -> int"``. A parameter with no kind is an int."""
    signature, _, result = row.partition(" -> ")
    name, _, listed = signature.partition(" ")
    parts = re.findall(r"(\w+):?([^\s?*]*)([?*]?)", listed)
    parameters = tuple(Parameter(key, kind or "int", arity) for key, kind, arity in parts)
    fields: dict[str, Any] = {"name": f"ttkernel.{name}", "given": irdl.var_operand_def()}
    for each in parameters:
        if each.kind not in TYPES:
            fields[f"{each.name}_property"] = irdl.prop_def(Attribute, prop_name=each.name)
    if result:
        fields["result"] = irdl.result_def(TYPES[result])
    if region:
        fields |= {"body": irdl.region_def("single_block"), "traits": irdl.traits_def(NoTerminator())}
    op: type[Op] = irdl.irdl_op_definition(type(name.title().replace("_", ""), (Op,), fields))
    op.PARAMETERS, op.RESULT, op.THREADS, op.SUMMARY = parameters, result or None, tuple(threads), summary
    _OPS.append(op)
    return op


def dialect() -> Dialect:
    return Dialect("ttkernel", list(_OPS), [type(each) for each in TYPES.values() if each is not i32])


FORMAT = "bf16|f32|bfp8|bfp4|i32|lf8|e4m3"

Program = define("program title:text architecture:wormhole_b0|blackhole columns:const rows:const", region=True)
#: The arguments come first, in order, and then the results. ``dtype`` is what the host holds it as.
Tensor = define(f"tensor shape:consts dtype:text format:{FORMAT} layout:tile|row_major is_result:flag -> tensor")
CircularBuffer = define(f"circular_buffer index:const format:{FORMAT} pages:const page_bytes:const -> cb")
#: Its value is its address in L1, which is the same on every core.
Semaphore = define("semaphore index:const initial:const -> int")
CompileTimeArg = define("compile_time_arg value:const -> int")
#: It has a value for each core, row by row.
RuntimeArg = define("runtime_arg values:consts -> int")
Thread = define(
    "thread kind:reader|writer|compute|single math_fidelity:hifi4|hifi3|hifi2|lofi fp32_dest_acc:flag "
    "dst_full_sync:flag configure:flag",
    region=True,
)
#: Only one of a compute kernel's three threads runs the region.
Only = define("only thread:unpack|math|pack", region=True)

Variable = define("variable value -> cell")
Load = define("load variable:cell -> int")
Store = define("store variable:cell value")
#: ``text`` has ``{}`` for each value, and its own braces doubled.
Print = define("print text:text values*")
Assert = define("assert condition text:text values*")


def declared(program: Op, kind: type[Op]) -> list[Op]:
    return [op for op in program.block.ops if isinstance(op, kind)]


def declaration(value: SSAValue) -> Op:
    assert isinstance(value.owner, Op)
    return value.owner


def name_of(op: Op) -> str:
    """The name that the kernel's source gives to a declaration."""
    return op.results[0].name_hint or op.word()


def _around(op: Operation, kind: type[Op]) -> Op | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, kind) else _around(parent, kind)


def thread_of(op: Operation) -> Op:
    thread = _around(op, Thread)
    assert thread is not None
    return thread


def is_guarded(op: Operation) -> bool:
    """Whether only one of a compute kernel's threads reaches it."""
    return _around(op, Only) is not None


def dst_tiles(thread: Op) -> int:
    """How many tiles one acquire of Dst gives."""
    return 16 // (2 if thread["fp32_dest_acc"] else 1) // (1 if thread["dst_full_sync"] else 2)
