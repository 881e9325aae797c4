"""Chooses instructions for a kernel of the thread dialect. What all threads share stays in scalar registers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import f32, f64, i1
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from tilewright.ir import thread
from tilewright.ir.definition import INT64, decode, settings_of
from tilewright.ir.types import spec_of
from tilewright.loops.scopes import Values, remove_unused
from tilewright.targets.amdgpu import sequences
from tilewright.targets.amdgpu.builder import KernelBuilder, Signed, literal_of
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.dialect import INSTRUCTIONS, register_type, registers_of
from tilewright.targets.amdgpu.isa import LOADS

#: For each function of two integers: the scalar instruction, and the vector one.
_INTEGERS = {
    "addi": ("add_i32", "add_u32"),
    "subi": ("sub_i32", "sub_u32"),
    "muli": ("mul_i32", "mul_lo_u32"),
    "mulhi": ("mul_hi_u32", "mul_hi_u32"),
    "shli": ("lshl_b32", "lshlrev_b32"),
    "shrui": ("lshr_b32", "lshrrev_b32"),
    "shrsi": ("ashr_i32", "ashrrev_i32"),
    **{f"{name}i": (f"{name}_b32",) * 2 for name in ("and", "or", "xor")},
    **{f"{name}{sign}i": (f"{name}_{kind}32",) * 2 for name in ("min", "max") for sign, kind in ("si", "uu")},
}
#: With the names of the result's type and the operand's.
_FLOATS = {
    name: f"{name.removesuffix('f').removesuffix('num')}_{{0}}" for name in ["addf", "mulf", "maxnumf", "minnumf"]
}
_FLOATS |= {name: f"{name}_{{0}}" for name in ("fma", "floor", "ceil", "trunc")}
_FLOATS |= {"sitofp": "cvt_{0}_i32", "uitofp": "cvt_{0}_u32", "fptosi": "cvt_i32_{1}", "fptoui": "cvt_u32_{1}"}
_FLOATS |= {"extf": "cvt_f64_f32", "truncf": "cvt_f32_f64", "from_half": "cvt_f32_f16", "to_half": "cvt_f16_f32"}
_ATOMICS = {"addi": "add", "addf": "add_f32", "maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin"}
_ATOMICS |= {"andi": "and", "ori": "or"}
_DPP = {1: "quad_perm:[1,0,3,2]", 2: "quad_perm:[2,3,0,1]", 8: "row_ror:8"}
_MOST_GLOBAL_OFFSET, _SIGN = 4096, 1 << 31


class _Selection:
    def __init__(self, kernel: func.FuncOp, chip: Chip, sizes: Sequence[str]) -> None:
        self.code, self._sizes, self._buffers = KernelBuilder(chip), sizes, len(kernel.args)
        self._do, self._values = self.code.instruction, dict[SSAValue, Any]()
        self._made: list[dict[Any, Any]] = [{}]

    def _once(self, name: str, *operands: Any, **how: Any) -> Any:
        """For the instructions that a thread's op shares with others."""
        key = name, *(repr(x) if isinstance(x, int | float) else x for x in operands)
        if (found := next((each[key] for each in self._made if key in each), None)) is None:
            found = self._made[-1][key] = (
                self.code.range(operands) if name == "range" else self._do(name, *operands, **how)
            )
        return found

    def _argument(self, name: str, offset: int) -> SSAValue:
        type = register_type("s", 1 + name.endswith("2"))
        return self.code.pure(INSTRUCTIONS[name], [self.code.arguments], type, offset=INT64.encode(offset))

    def _plain(self, x: Any) -> Any:
        """With any change of sign made."""
        if not isinstance(x, Signed):
            return x
        *low, high = self.code.parts(x.value)
        high = self._integer("andi", high, _SIGN - 1) if x.is_absolute else high
        return self.code.range([*low, self._integer("xori", high, _SIGN) if x.is_negated else high])

    def _integer(self, function: str, *operands: Any) -> Any:
        (scalar, vector), values = _INTEGERS[function], list(map(self.code.value, operands))
        if all(registers_of(each).file in "s#" for each in values):
            return self._do(f"s_{scalar}", *values)
        return self._once(f"v_{vector}", *values[:: -1 if "rev" in vector else 1])

    def _add(self, op: Operation, args: Values) -> Any:
        for position, each in enumerate(op.operands):
            shift: Any = args[position].owner
            if type(shift) is INSTRUCTIONS["v_lshlrev_b32"] and each.has_one_use() and each.owner.parent is op.parent:
                return self._do("v_lshl_add_u32", *shift.operands[::-1], args[1 - position])
        return self._integer("addi", *args)

    def _compare(self, op: Operation, args: Values) -> Any:
        predicate, kind = settings_of(op)["predicate"], op.operands[0].type
        if kind in (f32, f64):
            return self._do(f"v_cmp_{ {'une': 'neq', 'uno': 'u'}.get(predicate, predicate[1:]) }_{kind}", *args)
        return self._do(f"v_cmp_{predicate[-2:]}_{'i' if predicate[0] == 's' else 'u'}32", *map(self._plain, args))

    def _function(self, op: Operation, function: str, args: list[Any]) -> Any:
        code, type, source = self.code, op.results[0].type, op.operands[0].type
        if function in ("negf", "absf", "subf"):
            x = args[-1] if isinstance(args[-1], Signed) else Signed(args[-1])
            x = Signed(x.value, is_absolute=True) if function == "absf" else x._replace(is_negated=not x.is_negated)
            if function == "subf" and type == f32:
                return self._do("v_sub_f32", *args)
            return self._do("v_add_f64", args[0], x) if function == "subf" else x
        if function in ("cmpf", "cmpi"):
            return self._compare(op, args)
        moved: Any = getattr(args[-1], "owner", None)
        if function == "addf" and isinstance(moved, INSTRUCTIONS["v_mov_b32_dpp"]) and moved.operands[0] is args[0]:
            return self._do("v_add_f32_dpp", args[0], args[0], **settings_of(moved))
        if function in _FLOATS:
            args = args if source in (f32, f64) else list(map(self._plain, args))
            return self._do(f"v_{_FLOATS[function].format(type, source)}", *args)
        args = list(map(self._plain, args))
        if type == i1:
            return self._do(f"s_{function[:-1]}_b{code.chip.wave}", *args)
        rules: dict[str, Callable[..., Any]] = {
            "addi": lambda *x: self._add(op, list(x)),
            "select": partial(sequences.choose, code),
            "bitcast": lambda x: x,
            "join": lambda *x: code.range(x),
            "low": lambda x: code.parts(x)[0],
            "high": lambda x: code.parts(x)[1],
            "divui": partial(sequences.quotient, code),
            "divf": partial(sequences.divide, self._once, str(type)),
            "sqrt": partial(sequences.square_root, code, str(type)),
            "exp": partial(sequences.exp, code),
        }
        return rules.get(function, partial(self._integer, function))(*args)

    def _access(self, op: Operation, args: list[Any]) -> Any:
        buffer, settings, offset = op.operands[0], settings_of(op), self._plain(args[1])
        nbytes, plus, words = settings["bytes"], settings["plus"], list(map(self._plain, args[3:]))
        mask = None if op.results or literal_of(args[2]) is not None else args[2]
        data = [self.code.range(words)] if words else []
        if isinstance(buffer, BlockArgument):
            name = f"load_{LOADS[nbytes]}" if op.results else f"store_{LOADS[nbytes].removeprefix('u')}"
            name = f"atomic_{_ATOMICS[settings['combiner']]}" if "combiner" in settings else name
            far, near = plus - plus % _MOST_GLOBAL_OFFSET, plus % _MOST_GLOBAL_OFFSET
            offset = self._integer("addi", offset, far) if far else offset
            offset = offset if registers_of(offset).file == "v" else self._once("v_mov_b32", offset)
            made = self._do(
                f"global_{name}",
                offset,
                *data,
                self._argument("s_load_dwordx2", 8 * buffer.index),
                offset=near,
                mask=mask,
            )
        else:
            name = f"{'read' if op.results else 'write'}_{'b' if nbytes >= 4 else 'u'}{8 * nbytes}"
            made = self._do(f"ds_{name}", offset, *data, offset=plus % (1 << 16), lds=args[0], mask=mask)
        return self.code.parts(made) if op.results else []

    def _shuffle(self, op: Operation, x: Any) -> Any:
        if (xor := decode(op.properties["xor"])) in _DPP:
            return self._do("v_mov_b32_dpp", x, modifiers=f"{_DPP[xor]} row_mask:0xf bank_mask:0xf")
        address = self.code.thread_id
        for name, number in ("v_and_b32", self.code.chip.wave - 1), ("v_xor_b32", xor), ("v_lshlrev_b32", 2):
            address = self.code.pure(INSTRUCTIONS[name], [self.code.literal(number), address], register_type("v"))
        return self._do("ds_bpermute_b32", address, x)

    def _matrix(self, op: Operation, args: list[Any]) -> Values:
        words, count = list(map(self._plain, args)), len(op.results)
        half, sums = (len(words) - count) // 2, words[-count:]
        operands = [self._once("range", *each) for each in (words[:half], words[half:-count])]
        start = 0 if self.code.chip.is_cdna and all(literal_of(each) == 0 for each in sums) else self.code.range(sums)
        return self.code.parts(self._do(decode(op.properties["unit"]), *operands, start))

    def _flat(self, args: Sequence[Any]) -> Values:
        return [word for each in args for word in self.code.parts(self._plain(each))]

    def _gathered(self, values: Sequence[SSAValue], flat: Values) -> Values:
        words = iter(flat)
        return [self.code.range([next(words), next(words)]) if each.type == f64 else next(words) for each in values]

    def _loop(self, op: Operation, args: list[Any]) -> Values:
        """All that it carries is in single vector registers, which the allocator joins into ranges again."""
        code, inner = self.code, op.regions[0].block

        def body(counter: SSAValue, carried: Values) -> Values:
            self._made.append({})
            self._values.update(zip(inner.args, [counter, *self._gathered(op.results, carried)], strict=True))
            ends = self._flat(self.lower(inner))
            self._made.pop()
            return ends

        count = self._do("v_readfirstlane_b32", args[0]) if registers_of(args[0]).file == "v" else args[0]
        starts = [x if literal_of(x) is not None else code.moved(x, "v") for x in self._flat(args[1:])]
        return self._gathered(op.results, code.loop(count, starts, body))

    def _constant(self, op: Operation) -> SSAValue:
        value, type = decode(op.properties["value"]), op.results[0].type
        if type == i1:
            return self.code.literal(-value)
        return self.code.value(value, "d" if type == f64 else "f" if type == f32 else "u")

    def _spell(self, op: Operation, args: list[Any]) -> Any:
        code = self.code
        rules: dict[type, Callable[[], Any]] = {
            thread.Id: lambda: code.thread_id,
            thread.BlockId: lambda: code.block_id,
            thread.Size: lambda: self._argument(
                "s_load_dword", 8 * self._buffers + 4 * self._sizes.index(settings_of(op)["of"])
            ),
            thread.Shared: lambda: code.lds(spec_of(op.results[0]).bytes),
            thread.Barrier: lambda: self._do("s_barrier", loads="loads" in op.properties) or [],
            thread.Shuffle: lambda: self._shuffle(op, self._plain(args[0])),
            thread.Matrix: lambda: self._matrix(op, args),
            thread.Loop: lambda: self._loop(op, args),
        }
        return rules.get(type(op), lambda: self._access(op, args))()

    def _value(self, value: SSAValue) -> Any:
        """An f64 constant is made where it is used, since a function has more of them than there are registers."""
        return self._constant(value.owner) if isinstance(value.owner, thread.Constant) else self._values.get(value)

    def lower(self, body: Block) -> list[Any]:
        *ops, end = body.ops
        for op in (op for op in ops if not isinstance(op, thread.Constant)):
            args, function = list(map(self._value, op.operands)), op.name.partition(".")[2]
            made = self._function(op, function, args) if function in thread.FUNCTIONS else self._spell(op, args)
            self._values.update(zip(op.results, made if isinstance(made, list) else [made], strict=True))
        return list(map(self._value, end.operands))


def select(kernel: func.FuncOp, chip: Chip, sizes: Sequence[str]) -> Block:
    (selection := _Selection(kernel, chip, sizes)).lower(kernel.body.block)
    remove_unused(selection.code.body)
    return selection.code.body
