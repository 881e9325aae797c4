"""Builds a kernel of the amdgcn dialect. An operand that an instruction cannot take is first moved."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.errors import require
from tilewright.ir.definition import INT64, TEXT, decode
from tilewright.loops.scopes import ScopedBuilder, Values
from tilewright.targets.amdgpu import dialect
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.dialect import INSTRUCTIONS, Registers, register_type, registers_of
from tilewright.targets.amdgpu.isa import ROWS, VECTOR_UNITS, Row, Unit

_INLINE = {*range(-16, 65), *np.array([0.5, 1, 2, 4, -0.5, -1, -2, -4], np.float32).view(np.int32).tolist()}
#: So many literals of each file are loaded once for the whole kernel, and the others where they are used.
_KEPT_LITERALS = {"s": 24, "v": 6}
_MOST_OFFSETS = {Unit.GLOBAL: range(-4096, 4096), Unit.SHARED: range(1 << 16), Unit.SCALAR_MEMORY: range(1 << 20)}
_RESULT_FILES = {"v_readfirstlane_b32": "s", "v_accvgpr_write_b32": "a"}


class Signed(NamedTuple):
    """A float that is negated, or whose size is taken, as it is read."""

    value: SSAValue
    is_negated: bool = False
    is_absolute: bool = False


Operand: TypeAlias = SSAValue | Signed | int | float


def literal_of(value: SSAValue) -> int | None:
    return decode(value.owner.properties["value"]) if isinstance(value.owner, dialect.Literal) else None


def _pinned(text: str) -> Registers:
    found = re.fullmatch(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])", text)
    require(found, f'pin must name registers, such as "v4" or "v[4:7]", not {text!r}')
    assert found
    first, last = (int(found[2] or found[n]) for n in (3, 4))
    return Registers(found[1], last - first + 1, first)


class KernelBuilder(ScopedBuilder):
    """A `ValueError` from it says what is wrong with an instruction."""

    def __init__(self, chip: Chip) -> None:
        self.chip, self.body = chip, Block()
        super().__init__(self.body)
        self.location: LocationAttr = UNKNOWN_LOC
        self._kept: dict[str, set[SSAValue]] = {file: set() for file in _KEPT_LITERALS}
        types = register_type("s", 2, 0), register_type("s", 1, chip.user_registers), register_type("v", 1, 0)
        self.arguments, self.block_id, self.thread_id = self.add(dialect.Entry.create(result_types=types))

    def add(self, op: Operation, depth: int | None = None) -> Values:
        op.location = self.location
        return super().add(op, depth)

    def width(self, letter: str) -> int:
        return int(letter) if letter.isdigit() else self.chip.mask_registers if letter == "m" else 1 + (letter in "dq")

    def literal(self, number: int) -> SSAValue:
        require(-(1 << 31) <= number < 1 << 32, f"{number} does not fit in a register")
        return self.pure(
            dialect.Literal, (), register_type("#"), value=INT64.encode((number + (1 << 31)) % (1 << 32) - (1 << 31))
        )

    def value(self, x: Any, letter: str = "u") -> SSAValue:
        """A Python number becomes a literal. Where a float is wanted, an integer stands for that float."""
        if isinstance(x, SSAValue):
            return x
        require(isinstance(x, int | float | np.number), f"an operand is a register or a number, not {x!r}")
        if letter == "d":
            return self.range(np.array([x], np.float64).view(np.int32).tolist(), "s")
        return self.literal(
            int(np.float32(x).view(np.int32) if letter == "f" or isinstance(x, float | np.floating) else x)
        )

    def moved(self, value: SSAValue, file: str) -> SSAValue:
        """To the vector registers; or a literal to the scalar ones."""
        have = registers_of(value)
        if have.file == file:
            return value
        require(have.file in "#s", f"an operand is in {have}, and must be in the {dialect.FILES[file]} registers")
        if have.count > 1:
            return self.range(self.parts(value), file)
        kept, op = self._kept[file], INSTRUCTIONS[f"{file}_mov_b32"]
        kept |= {value} if have.file == "#" and len(kept) < _KEPT_LITERALS[file] else set()
        if value in kept:
            return self.pure(op, [value], register_type(file))
        return self.add(op.create(operands=[value], result_types=[register_type(file)]))[0]

    def range(self, parts: Sequence[Any], file: str = "v", pin: str | None = None) -> SSAValue:
        """Consecutive registers with those values."""
        values = [y for x in map(self.value, parts) for y in (self.parts(x) if registers_of(x).count > 1 else [x])]
        whole: Any = values[0].owner if values else None
        is_whole = type(whole) is dialect.Parts and values == list(whole.results)
        if not pin and is_whole and registers_of(whole.operands[0]).file == file:
            return whole.operands[0]  # type: ignore[no-any-return]
        if not pin and len(values) == 1 and registers_of(values[0]).file == file:
            return values[0]
        require(
            values and (file != "s" or all(registers_of(x).file in "s#" for x in values)), "cannot be made of those"
        )
        return self.add(dialect.Range.create(operands=values, result_types=[self._type(file, len(values), pin)]))[0]

    def parts(self, value: SSAValue) -> Values:
        file, count, first = registers_of(value)
        if count == 1 or (type(value.owner) is dialect.Range and first is None):
            return list(value.owner.operands) if count > 1 else [value]  # type: ignore[union-attr]
        types = [register_type(file, 1, None if first is None else first + n) for n in range(count)]
        return self.add(dialect.Parts.create(operands=[value], result_types=types))

    def lds(self, nbytes: int) -> SSAValue:
        return self.add(
            dialect.Lds.create(result_types=[register_type("lds")], properties={"bytes": INT64.encode(nbytes)})
        )[0]

    def _type(self, file: str, count: int, pin: str | None) -> Any:
        if pin is None:
            return register_type(file, count)
        wanted = _pinned(pin)
        require(wanted[:2] == (file, count), f"gives {Registers(file, count)}, which cannot be pinned to {pin}")
        first, step = wanted.first or 0, self.chip.alignment(file, count)
        require(first % step == 0, f"needs {pin} to start at a multiple of {step}")
        require(first + count <= self.chip.registers[file], f"is pinned to {pin}, which {self.chip.name} lacks")
        return register_type(*wanted)

    def _for_vector_unit(self, row: Row, values: Values, has_signs: bool) -> Values:
        """A mask has the first call on the constant bus."""
        if row.commutes and not has_signs and registers_of(values[0]).file == "v":
            values = values[::-1]
        is_short = row.is_short and not has_signs and all(registers_of(x).file == "v" for x in values[1:])
        bus, has_literal, legal = set[SSAValue](), False, list(values)
        for position in sorted(range(len(values)), key=lambda n: row.operands[n] != "m"):
            value, number = values[position], literal_of(values[position])
            if registers_of(value).file == "v" or number in _INLINE or value in bus:
                legal[position] = legal[values.index(value)] if value in bus else value
            elif len(bus) == self.chip.constant_bus or registers_of(value).file == "a":
                legal[position] = self.moved(value, "v")
            else:
                bus.add(value)
                is_inside = number is not None and not has_literal and (is_short or not self.chip.is_cdna)
                legal[position], has_literal = value if is_inside else self.moved(value, "s"), has_literal or is_inside
        return legal

    def _legal(self, row: Row, values: Values, has_signs: bool) -> Values:
        for position, (value, letter) in enumerate(zip(values, row.operands, strict=True)):
            have, wanted = registers_of(value), self.width(letter)
            fits = have.count == wanted and have.file != "lds" and (letter not in "mq" or have.file == "s")
            is_free = literal_of(value) == 0 or (literal_of(value) == -1 and letter in "mq")
            require(
                fits or is_free,
                f"takes {wanted} {'scalar ' * (letter in 'mq')}registers as its operand {position + 1}, not {have}",
            )
        if row.unit is Unit.SCALAR:
            require(all(registers_of(x).file in "s#" for x in values), "takes no vector register")
            are_long = [literal_of(x) not in {None, *_INLINE} for x in values]
            return [self.moved(values[0], "s"), values[1]] if sum(are_long) > 1 else values
        if row.unit in VECTOR_UNITS and not row.operands.isdigit() and row.operands != "h":
            return self._for_vector_unit(row, values, has_signs)
        may_accumulate = row.unit is Unit.MATRIX or row.name == "v_accvgpr_read_b32"
        return [
            value
            if letter == "q"
            or (may_accumulate and registers_of(value).file == "a")
            or (row.unit is Unit.MATRIX and position == 2 and literal_of(value) == 0)
            else self.range([value] * int(letter))
            if literal_of(value) is not None and self.width(letter) > 1
            else self.moved(value, "v")
            for position, (value, letter) in enumerate(zip(values, row.operands, strict=True))
        ]

    def _result(self, row: Row, values: Values, pin: str | None) -> Any:
        is_scalar = row.unit in (Unit.SCALAR, Unit.SCALAR_MEMORY) or row.result == "m"
        file = _RESULT_FILES.get(row.name, "s" if is_scalar else "v")
        if row.unit is Unit.MATRIX and not pin and registers_of(values[2]).file != "#":
            return values[2].type
        return self._type(
            pin[:1] if row.unit is Unit.MATRIX and pin and pin[0] == "a" else file, self.width(row.result), pin
        )

    def instruction(
        self,
        name: str,
        *operands: Operand,
        offset: int = 0,
        lds: Any = None,
        mask: Any = None,
        pin: str | None = None,
        **more: Any,
    ) -> Any:
        """Gives its result, if it has one. An access happens only in the lanes of its ``mask``."""
        row = ROWS[name]
        require(row.only in ("", self.chip.name), f"is not an instruction of {self.chip.name}")
        require(len(operands) == len(row.operands), f"takes {len(row.operands)} operands, not {len(operands)}")
        require(offset in _MOST_OFFSETS.get(row.unit, [0]), f"cannot take an offset of {offset}")
        require(lds is None or (row.unit is Unit.SHARED and registers_of(lds).file == "lds"), "takes no such lds")
        is_mask = mask is not None and registers_of(mask)[:2] == ("s", self.chip.mask_registers)
        require(mask is None or (is_mask and row.unit in (Unit.GLOBAL, Unit.SHARED)), "takes no such mask")
        signed = {n: x for n, x in enumerate(operands) if isinstance(x, Signed)}
        require(all(row.operands[n] in "fd" for n in signed), "cannot change the sign of that operand")
        signs = sum((x.is_negated + 2 * x.is_absolute) << 2 * n for n, x in signed.items())
        values = [self.value(signed[n].value if n in signed else x, row.operands[n]) for n, x in enumerate(operands)]
        values = [
            self.moved(x, "s") if n in signed and literal_of(x) is not None and row.operands[n] == "f" else x
            for n, x in enumerate(values)
        ]
        values, settings = self._legal(row, values, bool(signs)), {"offset": offset, "signs": signs, **more}
        properties = {key: (TEXT if isinstance(x, str) else INT64).encode(x) for key, x in settings.items() if x}
        types = [self._result(row, values, pin)] if row.result else []
        extra = [each for each in (lds, mask) if each is not None]
        results = self.add(
            INSTRUCTIONS[name].create(operands=[*values, *extra], result_types=types, properties=properties)
        )
        return results[0] if results else None

    def _like(self, value: SSAValue) -> Any:
        """With its pin, unless that is only where the kernel's own numbers arrive."""
        return register_type(*registers_of(value)[:2]) if isinstance(value.owner, dialect.Entry) else value.type

    def loop(self, count: Any, starts: Sequence[Any], body: Callable[[SSAValue, Values], Sequence[Any]]) -> Values:
        """A start that is a literal is carried in a vector register, and any other in registers like its own."""
        count, starts, location = self.value(count), list(map(self.value, starts)), self.location
        require(registers_of(count)[:2] in (("s", 1), ("#", 1)), "takes a count in a scalar register, or a number")
        types = [register_type("v") if literal_of(each) is not None else self._like(each) for each in starts]
        with self.scope([register_type("s"), *types], guarded=False) as block:
            ends = list(map(self.value, body(block.args[0], list(block.args[1:]))))
            self.location = location
            require(len(ends) == len(starts), f"carries {len(starts)} values, and its body gives {len(ends)}")
            for have, want in zip(map(registers_of, ends), map(registers_of, block.args[1:]), strict=True):
                require(
                    have.count == want.count and (want.file != "s" or have.file in "s#"),
                    f"carries {want}, and its body gives {have}",
                )
            self.add(dialect.Yield.create(operands=ends))
        return self.add(dialect.Loop.create(operands=[count, *starts], result_types=types, regions=[Region(block)]))
