"""What a kernel that is written by hand is given: a method for each instruction, and values that Python cannot test."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
from xdsl.ir import SSAValue

from tilewright.errors import Error, KernelError, require
from tilewright.ir.diagnostics import diagnostic
from tilewright.kernels.language.source import location_of, remember
from tilewright.targets.amdgpu.builder import KernelBuilder, Signed
from tilewright.targets.amdgpu.dialect import INSTRUCTIONS, Registers, registers_of, row_of
from tilewright.targets.amdgpu.isa import ROWS
from tilewright.targets.amdgpu.waits import COUNTERS

_DPP = r"quad_perm:\[[0-3](,[0-3]){3}\]|row_ror:([1-9]|1[0-5])"
#: These take a float's bits as they are.
_MOVES = "v_mov_b32", "s_mov_b32", "v_cndmask_b32"


class Value:
    def __init__(self, operand: SSAValue | Signed) -> None:
        self.operand, self.value = operand, operand.value if isinstance(operand, Signed) else operand

    @property
    def registers(self) -> Registers:
        return registers_of(self.value)

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError("Python cannot see what a register will hold; use v_cmp with v_cndmask_b32 or mask=")

    __eq__ = __ne__ = __bool__
    __hash__ = object.__hash__


def _is_float(x: Any) -> bool:
    return isinstance(x, float | np.floating)


def _require_one_kind(start: Any, end: Any) -> None:
    """A loop does not know the type of what it carries, so 1 is not 1.0."""
    row = row_of(end.owner) if isinstance(end, SSAValue) else None  # type: ignore[arg-type]
    ends_as_float = _is_float(end) or (row is not None and row.result == "f")
    is_mixed = (isinstance(start, int) and start and ends_as_float) or (
        _is_float(start) and isinstance(end, int) and end
    )
    require(not is_mixed, "mixes an integer with floats; write 1.0 for 1")


class Writer:
    def __init__(self, code: KernelBuilder) -> None:
        self._code, self.arch, self.wave = code, code.chip.name, code.chip.wave
        self.thread, self.block = Value(code.thread_id), Value(code.block_id)

    def _taken(self, x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        open_, maker = [each.block for each in self._code.scopes], x.value.owner
        require(maker in open_ or maker.parent in open_, "takes a value of a loop that has ended, or of another kernel")
        return x.operand

    @contextmanager
    def _line(self, name: str) -> Iterator[None]:
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") in (__name__, "contextlib"):
            frame = frame.f_back
        remember(frame.f_code.co_filename)
        here = self._code.location = location_of(frame.f_code.co_filename, frame.f_lineno)
        try:
            yield
        except ValueError as reason:
            raise reason if isinstance(reason, Error) else diagnostic(KernelError, here, f"{name} {reason}") from None

    def _instruction(
        self, name: str, *operands: Any, offset: int = 0, lds: Any = None, mask: Any = None, pin: str | None = None
    ) -> Any:
        with self._line(name):
            how: dict[str, Any] = {"offset": offset, "lds": self._taken(lds), "mask": self._taken(mask), "pin": pin}
            require(all(x is None or isinstance(x, Value) for x in (lds, mask)), "takes no number as lds or mask")
            if name.endswith("_dpp"):
                operands, control = operands[:-1], str(*operands[-1:])
                require(
                    re.fullmatch(_DPP, control),
                    f'ends with "quad_perm:[1,0,3,2]", "row_ror:8" or the like, not {control!r}',
                )
                how["modifiers"] = f"{control} row_mask:0xf bank_mask:0xf"
            for each, letter in zip(operands, ROWS[name].operands, strict=False):
                require(not _is_float(each) or letter not in "uihqm" or name in _MOVES, f"takes an integer, not {each}")
            result = self._code.instruction(name, *map(self._taken, operands), **how)
        return result and Value(result)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in INSTRUCTIONS:
            raise AttributeError(f"there is no instruction {name}")
        return partial(self._instruction, name)

    def s_waitcnt(self, **counts: int) -> None:
        with self._line("s_waitcnt"):
            are_known = counts and all(count in range(COUNTERS.get(name, -1) + 1) for name, count in counts.items())
            require(are_known, f"takes {' or '.join(f'{name} up to {most}' for name, most in COUNTERS.items())}")
            self._code.instruction("s_waitcnt", modifiers=" ".join(f"{name}({int(n)})" for name, n in counts.items()))

    def s_nop(self, count: int = 0) -> None:
        with self._line("s_nop"):
            require(count in range(8), "takes a count from 0 to 7")
            self._code.instruction("s_nop", modifiers=str(int(count)))

    def s_waitcnt_depctr(self) -> None:
        with self._line("s_waitcnt_depctr"):
            require(not self._code.chip.is_cdna, "is for gfx1100")
            self._code.instruction("s_waitcnt_depctr", modifiers=str(0x0FFF))

    def neg(self, x: Value) -> Value:
        signed = x.operand if isinstance(x.operand, Signed) else Signed(x.value)
        return Value(signed._replace(is_negated=not signed.is_negated))

    def abs(self, x: Value) -> Value:
        return Value(Signed(x.value, is_absolute=True))

    def range(self, *parts: Any, file: str = "v", pin: str | None = None) -> Value:
        with self._line("range"):
            file = pin[0] if pin else file
            require(self._code.chip.registers.get(file), f"has no registers {file!r} on {self.arch}")
            return Value(self._code.range(list(map(self._taken, parts)), file, pin))

    def parts(self, x: Value) -> list[Value]:
        with self._line("parts"):
            parts = self._code.parts(self._code.value(self._taken(x)))
            return [Value(self._code.range([each], x.registers.file)) for each in parts]

    def lds(self, nbytes: int) -> Value:
        with self._line("lds"):
            require(isinstance(nbytes, int) and nbytes > 0, "takes a number of bytes")
            return Value(self._code.lds(nbytes))

    def loop(self, count: Any, *starts: Any) -> Callable[[Callable[..., Any]], Any]:
        """Decorates the body, whose name then stands for the loop's results."""

        def decorate(body: Callable[..., Any]) -> Any:
            def listed(counter: SSAValue, carried: list[SSAValue]) -> list[Any]:
                made = body(*map(Value, (counter, *carried)))
                ends = list(
                    map(self._taken, () if made is None else made if isinstance(made, tuple | list) else [made])
                )
                for pair in zip(starts, ends, strict=False):
                    _require_one_kind(*pair)
                return ends

            with self._line("loop"):
                is_count = isinstance(count, Value) or (isinstance(count, int | np.integer) and 0 <= count < 1 << 31)
                require(is_count, f"takes a whole count below 2³¹, not {count!r}")
                results = list(map(Value, self._code.loop(self._taken(count), list(map(self._taken, starts)), listed)))
            return results[0] if len(results) == 1 else results

        return decorate
