"""Spells a kernel of the thread dialect in SPIR-V."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import VectorType, f16, f32, f64, i1, i32
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilewright.errors import UnsupportedError
from tilewright.ir import thread
from tilewright.ir.definition import decode, settings_of
from tilewright.loops.scopes import Values
from tilewright.targets.vulkan.buffers import Bindings
from tilewright.targets.vulkan.features import Features
from tilewright.targets.vulkan.spirv import dialect
from tilewright.targets.vulkan.spirv.builder import TRIPLE, ModuleBuilder

_SPELLINGS = dict(
    pair.split("=")
    for pair in [
        "addi=IAdd",
        "subi=ISub",
        "muli=IMul",
        "divui=UDiv",
        "andi=BitwiseAnd",
        "ori=BitwiseOr",
        "xori=BitwiseXor",
        "shli=ShiftLeftLogical",
        "shrui=ShiftRightLogical",
        "shrsi=ShiftRightArithmetic",
        "minsi=GL.SMin",
        "maxsi=GL.SMax",
        "minui=GL.UMin",
        "maxui=GL.UMax",
        "select=Select",
        "bitcast=Bitcast",
        "addf=FAdd",
        "subf=FSub",
        "mulf=FMul",
        "divf=FDiv",
        "fma=GL.Fma",
        "negf=FNegate",
        "absf=GL.FAbs",
        "maxnumf=GL.FMax",
        "minnumf=GL.FMin",
        "sqrt=GL.Sqrt",
        "floor=GL.Floor",
        "ceil=GL.Ceil",
        "sitofp=ConvertSToF",
        "uitofp=ConvertUToF",
        "fptosi=ConvertFToS",
        "fptoui=ConvertFToU",
        "extf=FConvert",
        "truncf=FConvert",
    ]
)
_ON_TRUTHS = {"andi": "LogicalAnd", "ori": "LogicalOr", "xori": "LogicalNotEqual"}
_RELATIONS = {"eq": "Equal", "ne": "NotEqual", "lt": "LessThan", "le": "LessThanEqual"}
_RELATIONS |= {"gt": "GreaterThan", "ge": "GreaterThanEqual"}
_USES = {"left": "MatrixA", "right": "MatrixB", "sums": "MatrixAcc"}
_PAIR, _HALVES = VectorType(i32, [2]), VectorType(f16, [2])


def _mask_of(op: Operation) -> SSAValue | None:
    is_masked = isinstance(op, thread.Store) and not isinstance(op.operands[2].owner, thread.Constant)
    return op.operands[2] if is_masked else None


class _Lowering:
    def __init__(self, kernel: func.FuncOp, features: Features, sizes: Sequence[str]) -> None:
        self.code, self._features, self._sizes = ModuleBuilder(kernel.sym_name.data), features, sizes
        self.buffers, self._values = Bindings(kernel, self.code, features, sizes), dict[SSAValue, SSAValue]()
        self.uses_subgroups = any(isinstance(op, (thread.Shuffle, thread.MultiplyFragments)) for op in kernel.walk())
        self.code.capabilities |= {"VulkanMemoryModel"} if features.matrix else set()
        for type in {each.type for op in kernel.walk() for each in op.results} & {f32, f64}:
            self._use(type)

    def _use(self, type: Any) -> None:
        """Unless it is told, a driver may take it that no value is infinite or NaN, and may round towards zero."""
        if type == f64 and not self._features.has_doubles:
            raise UnsupportedError("a kernel needs f64, which the device lacks")
        self.code.capabilities |= {f"Float{type.bitwidth}"} - {"Float32"}
        self.code.mode("SignedZeroInfNanPreserve", type.bitwidth)
        for mode, widths in ("DenormPreserve", self._features.denormals), ("RoundingModeRTE", self._features.rounding):
            for bits in widths:
                self.code.mode(mode, bits)

    def _built_in(self, name: str, type: Attribute = i32) -> Any:
        value = self.code.op("Load", type, self.code.variable(name, type, "Input", built_in=name))
        return value if type is i32 else self._part(value, 0)

    def _part(self, value: SSAValue, index: int, type: Attribute = i32) -> Any:
        return self.code.op("CompositeExtract", type, value, indices=[index])

    def _thread_id(self) -> Any:
        """Nothing says that subgroups take the threads in order."""
        if not self.uses_subgroups:
            return self._built_in("LocalInvocationIndex")
        self.code.capabilities.add("GroupNonUniform")
        first = self.code.op("IMul", i32, self._built_in("SubgroupId"), self.code.constant(self._features.subgroup))
        return self.code.op("IAdd", i32, first, self._built_in("SubgroupLocalInvocationId"))

    def _exact(self, name: str, *args: SSAValue) -> Any:
        """Our functions rely on each rounding, which a driver would otherwise be free to regroup."""
        return self.code.op(name, args[0].type, *args, no_contraction=name in ("FAdd", "FSub", "FMul", "FDiv"))

    def _refined(self, rough: SSAValue, factor: SSAValue, wanted: SSAValue, slope: SSAValue) -> Any:
        """A step of Newton's method towards ``rough * factor == wanted``. Vulkan lets 6 / 3 be less than 2."""
        code, type = self.code, rough.type
        error = self._exact("GL.Fma", self._exact("FNegate", rough), factor, wanted)
        better = self._exact("FAdd", rough, self._exact("FDiv", error, slope))
        is_finite = code.op("FOrdLessThan", i1, self._exact("GL.FAbs", better), code.constant(math.inf, type))
        is_inexact = code.op("FUnordNotEqual", i1, error, code.constant(0, type))
        return code.op("Select", type, code.op("LogicalAnd", i1, is_finite, is_inexact), better, rough)

    def _compare(self, function: str, predicate: str, args: Values) -> Any:
        if predicate == "uno":
            return self.code.op("LogicalOr", i1, *(self.code.op("IsNan", i1, each) for each in args))
        kinds = {"o": "FOrd", "u": "FUnord"} if function == "cmpf" else {"": "I", "s": "S", "u": "U"}
        return self.code.op(kinds[predicate[:-2]] + _RELATIONS[predicate[-2:]], i1, *args)

    def _convert(self, function: str, args: Values) -> Any:
        code = self.code
        if function == "join":
            return code.op("Bitcast", f64, code.op("CompositeConstruct", _PAIR, *args))
        if function in ("low", "high"):
            return self._part(code.op("Bitcast", _PAIR, *args), int(function == "high"))
        self._use(f16)
        if function == "from_half":
            return code.op("FConvert", f32, self._part(code.op("Bitcast", _HALVES, *args), 0, f16))
        return code.op("Bitcast", i32, code.op("CompositeConstruct", _HALVES, *[code.op("FConvert", f16, *args)] * 2))

    def _function(self, op: Operation, args: Values) -> Any:
        code, function, type = self.code, op.name.partition(".")[2], op.results[0].type
        if function in ("cmpi", "cmpf"):
            return self._compare(function, settings_of(op)["predicate"], args)
        if function == "mulhi":
            return self._part(code.op("UMulExtended", dialect.struct(i32, i32), *args), 1)
        if function == "trunc":
            is_below = code.op("FOrdLessThan", i1, *args, code.constant(0, type))
            return code.op("Select", type, is_below, self._exact("GL.Ceil", *args), self._exact("GL.Floor", *args))
        if function not in _SPELLINGS:
            return self._convert(function, args)
        name = _ON_TRUTHS.get(function, "Select") if type == i1 else _SPELLINGS[function]
        if function == "divf" and type == f32 and not self._features.is_cpu:  # a huge divisor's reciprocal would be 0
            is_huge = code.op("FOrdGreaterThan", i1, self._exact("GL.FAbs", args[1]), code.constant(2.0**96, f32))
            scale = code.op("Select", f32, is_huge, code.constant(2.0**-32, f32), code.constant(1, f32))
            args = [self._exact("FMul", each, scale) for each in args]
        value = self._exact(name, *args) if type == args[0].type else code.op(name, type, *args)
        if function in ("divf", "sqrt") and not self._features.is_cpu:
            factor = args[1] if function == "divf" else value
            return self._refined(
                value, factor, args[0], factor if function == "divf" else self._exact("FAdd", value, value)
            )
        return value

    def _fragment(self, op: Operation, args: Values) -> Values:
        code, settings = self.code, settings_of(op)
        code.capabilities |= {"CooperativeMatrixKHR", "Float16"}
        held: Any = (op.results or op.operands)[-1].type
        type = dialect.matrix(*held.get_shape(), held.element_type, _USES[role := settings.get("role", "sums")])  # type: ignore[call-arg]
        if isinstance(op, thread.MultiplyFragments):
            name = "KHR.CooperativeMatrixMulAdd" if args else "CompositeConstruct"
            return [code.op(name, type, *args or [code.constant(0, f32)])]
        pointer, stride = self.buffers.shared(op.operands[0], args[1]), code.constant(settings["stride"] // 4)
        how = {
            "matrix_layout": "ColumnMajor" if role == "right" else "RowMajor",
            "memory_operand": self.buffers.sharing,
        }
        if op.results:
            return [code.op("KHR.CooperativeMatrixLoad", type, pointer, stride, **how)]
        code.op("KHR.CooperativeMatrixStore", None, pointer, args[2], stride, **how)
        return []

    def _barrier(self, op: Operation) -> None:
        flags = ["AcquireRelease", *["UniformMemory"] * ("loads" in op.properties), "WorkgroupMemory"]
        semantics = "|".join(flags + ["MakeAvailable", "MakeVisible"] * bool(self._features.matrix))
        self.code.op(
            "ControlBarrier", None, execution_scope="Workgroup", memory_scope="Workgroup", memory_semantics=semantics
        )

    def _loop(self, op: Operation, args: Values) -> Values:
        code, body, (count, *starts) = self.code, op.regions[0].block, args

        def step(carried: Values) -> Values:
            self._values.update(zip(body.args, carried, strict=True))
            return [code.op("IAdd", i32, carried[0], code.constant(1)), *self.lower(body)]

        return code.loop([code.constant(0), *starts], lambda x: code.op("SLessThan", i1, x[0], count), step)[1:]

    def _shuffle(self, op: Operation, value: SSAValue) -> Any:
        self.code.capabilities.add("GroupNonUniformShuffle")
        mask = self.code.constant(decode(op.properties["xor"]))
        return self.code.op("GroupNonUniformShuffleXor", i32, value, mask, execution_scope="Subgroup")

    def _spell(self, op: Operation, args: Values) -> Any:
        """Gives its results, or the only one."""
        code, buffers = self.code, self.buffers
        rules: dict[type, Callable[[], Any]] = {
            thread.Constant: lambda: code.constant(decode(op.properties["value"]), op.results[0].type),
            thread.Id: self._thread_id,
            thread.BlockId: lambda: code.op("IAdd", i32, self._built_in("WorkgroupId", TRIPLE), buffers.pushed(0)),
            thread.Size: lambda: buffers.pushed(1 + self._sizes.index(decode(op.properties["of"]))),
            thread.Shared: lambda: op.results,
            thread.Load: lambda: buffers.load(op, args[1]),
            thread.Store: lambda: buffers.store(op, args[1], args[3:]),
            thread.Barrier: lambda: self._barrier(op),
            thread.Shuffle: lambda: self._shuffle(op, args[0]),
            thread.Loop: lambda: self._loop(op, args),
        }
        return rules.get(type(op), lambda: self._fragment(op, args))()

    def lower(self, body: Block) -> Values:
        """Gives what it yields. Neighbouring stores with one mask share a branch."""
        *ops, end = body.ops
        for mask, group in groupby(ops, _mask_of):
            with self.code.when(self._values[mask]) if mask else nullcontext():
                for op in group:
                    args = [self._values.get(each, each) for each in op.operands]
                    made = (self._function if op.name.partition(".")[2] in thread.FUNCTIONS else self._spell)(op, args)
                    self._values.update(
                        zip(op.results, [made] if isinstance(made, SSAValue) else made or (), strict=True)
                    )
        return [self._values[each] for each in end.operands]


def module_of(kernel: func.FuncOp, features: Features, sizes: Sequence[str]) -> tuple[Operation, dict[str, Any]]:
    """With what a launch must know of it."""
    (lowering := _Lowering(kernel, features, sizes)).lower(kernel.body.block)
    facts = {"threads": decode(kernel.attributes[thread.THREADS]), "pieces": lowering.buffers.pieces}
    return lowering.code.finish(), facts | {"subgroups": lowering.uses_subgroups, "features": features}
