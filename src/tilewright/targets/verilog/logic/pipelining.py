"""Cuts combinational logic into stages that each fit a clock period."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.targets.verilog.logic.bits import FALSE, Bits, in_order, make, register

#: A flip-flop's own delay and set-up time. All times are in ns, and are rough ones for Sky130.
_REGISTER = 0.55


class Clocked(NamedTuple):
    """Something that gives its result a cycle after it takes its operands, such as a memory."""

    #: Takes whether its stage holds an item, and the operands.
    build: Callable[..., Bits]
    #: The time that it needs before the clock's edge, and after it.
    before: float = 0
    after: float = 0


def clocked(how: Clocked, width: int, *operands: Bits) -> Bits:
    return Bits("clocked", operands, width, how)


def _live_bits(x: Bits) -> int:
    """Without those that only extend it."""
    if x.op == "concat" and x.args[0].value == 0:
        return x.width - x.args[0].width
    return x.args[0].width if x.op == "sext" else x.width if x.value is None else x.value.bit_count()


def delay_of(x: Bits) -> float:
    depth = math.log2(max([2, *map(_live_bits, x.args)]))
    if x.op in ("add", "sub") or (x.op, x.data) == ("icmp", "ult"):
        return 0.1 + 0.22 * depth
    if x.op == "mul":
        return 0.6 * math.log2(max(min(map(_live_bits, x.args)), 1)) + 0.3 * depth
    if x.op in ("divu", "modu"):
        return 0.5 * x.width
    if x.op in ("shl", "shru"):
        return 0.2 + 0.2 * _live_bits(x.args[1])
    return {"icmp": 0.08 * depth, "mux": 0.2 + 0.04 * depth, "table": 0.2 * x.args[0].width if x.args else 0}.get(
        x.op
    ) or 0.1 * (x.op in ("and", "or", "xor"))


def longest_delay(outputs: Sequence[Bits]) -> float:
    return Pipeline(math.inf, FALSE).run(outputs)[2]


class Pipeline:
    """Each op goes in the earliest stage that has time for it."""

    def __init__(self, period: float, valid: Bits, enable: Bits | None = None) -> None:
        """No register changes while ``enable`` is low."""
        self._period, self._enable, self._valid = period, enable, [valid]
        #: For each signal: its copy in each stage from its own on, the number of that stage, and its time there.
        self._copies: dict[Bits, list[Bits]] = {}
        self._times: dict[Bits, tuple[int, float]] = {}

    def valid(self, stage: int) -> Bits:
        while len(self._valid) <= stage:
            self._valid.append(
                register(f"valid_s{len(self._valid)}", 1, resets=True).drive(self._valid[-1], self._enable)
            )
        return self._valid[stage]

    def _at(self, x: Bits, stage: int) -> Bits:
        copies, (own, _) = self._copies[x], self._times[x]
        if x.op in ("concat", "sext") and stage > own:  # their constant bits need no registers
            return make(x.op, tuple(self._at(each, stage) for each in x.args), x.width, x.data)
        while x.value is None and own + len(copies) <= stage:
            word = x.data if x.op in ("name", "input") else "held"
            copies.append(register(f"{word}_s{own + len(copies)}", x.width).drive(copies[-1], self._enable))
        return copies[0] if x.value is not None else copies[stage - own]

    def _place(self, x: Bits) -> None:
        needs, cycles, after = delay_of(x), 0, 0.0
        if x.op == "clocked":
            needs, cycles, after = x.data.before, 1, x.data.after
        elif x.op == "instance":
            needs, cycles, after = x.data[0].delay, x.data[0].latency, x.data[0].delay
            needs = self._period - _REGISTER if cycles else needs
        if needs + _REGISTER > self._period + 1e-9:
            what = {"mul": "a multiplier", "clocked": "an accumulator or a memory"}.get(x.op, "one step of logic")
            least = math.ceil((needs + _REGISTER) * 10) / 10
            raise UnsupportedError(f"{what} needs a clock_period of about {least:g} ns, not {self._period:g}")
        is_source = x.op in ("register", "wire")
        stage, time = max((self._times[each] for each in (() if is_source else x.args)), default=(0, 0.0))
        if time + needs + _REGISTER > self._period + 1e-9:
            stage, time = stage + 1, 0
        operands = () if is_source else tuple(self._at(each, stage) for each in x.args)
        if x.op == "instance" and cycles and self._enable is not None:
            operands = (*operands[:-1], self._enable)
        built = (
            x
            if is_source
            else x.data.build(self.valid(stage), *operands)
            if x.op == "clocked"
            else make(x.op, operands, x.width, x.data)
        )
        self._copies[x], self._times[x] = [built], (stage + cycles, after if cycles else time + needs)

    def run(self, outputs: Sequence[Bits]) -> tuple[list[Bits], int, float]:
        """The outputs, all in one stage; the number of that; and their time in it. Registers count as inputs."""
        for signal in in_order(outputs):
            if signal not in self._copies:
                self._place(signal)
        stage, time = max(self._times[each] for each in outputs)
        return [self._at(each, stage) for each in outputs], stage, time
