"""A design's operators. Each distinct one is a module, pipelined by itself."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

from tilewright.targets.verilog.arithmetic import operators
from tilewright.targets.verilog.arithmetic.numbers import Rounded, Value, convert
from tilewright.targets.verilog.arithmetic.sums import Accumulator
from tilewright.targets.verilog.formats import Format, RealFormat
from tilewright.targets.verilog.logic.bits import FALSE, TRUE, Bits, Module, port
from tilewright.targets.verilog.logic.names import Names, word
from tilewright.targets.verilog.logic.pipelining import Pipeline
from tilewright.targets.verilog.real import kernels as real

_GENERATORS: dict[str, tuple[Callable[..., Rounded], str]] = {
    real.ADD: (operators.add, "a + b"),
    real.MUL: (operators.multiply, "a * b"),
    real.FMA: (operators.fused_multiply_add, "a * b + c"),
    real.DIV: (operators.divide, "a / b"),
    real.SQRT: (operators.square_root, "The square root of a"),
    real.CONVERT: (convert, "a"),
}


def _generator_of(x: Any) -> tuple[Callable[..., Rounded], str]:
    """It takes the operands and the result's format. With what it does, in words."""
    if x.op == real.FUNCTION:
        unit, how = x.data.unit, x.data.unit.approximation
        what = f"A formula of {x.data.name.replace('_', ' and ')}, by {unit.method}, within {how.error:g} ulp"
        return lambda a, _: unit(a), what + f" ({how.bounds})" * bool(how.bounds)
    if x.op == real.COMPARE:
        return lambda a, b, _: Rounded(operators.compare(a, b, x.data)), f"The comparison {x.data}"
    if x.op in (real.MAX, real.MIN):
        what = f"The {'larger' if x.op == real.MAX else 'smaller'} of a and b"
        return lambda a, b, _: Rounded(operators.extreme(a, b, is_maximum=x.op == real.MAX)), what
    return _GENERATORS[x.op]


def _listed(formats: Sequence[Format]) -> str:
    return " and ".join(map(str, dict.fromkeys(formats)))


class Operators:
    def __init__(
        self, names: Names, prefix: str, period: float = math.inf, *, stalls: bool = False, counts: bool = False
    ) -> None:
        """With ``stalls``, a pipelined one has an enable. With ``counts``, each says when it saturates."""
        self._names, self._prefix, self.period, self._stalls, self._counts = names, prefix, period, stalls, counts
        self._modules: dict[Hashable, Module] = {}
        #: Those flags, of the operators that have been used since this was last emptied.
        self.saturations: list[Bits] = []

    def name(self, *words: object) -> str:
        return self._names.fresh(word("_".join(map(str, (self._prefix, *dict.fromkeys(words)))), "m"))

    def _module(self, name: str, note: str, inputs: list[Bits], result: Rounded, period: float) -> Module:
        outputs = {"y": result.bits} | (
            {"saturated": result.saturated} if self._counts and result.saturated is not FALSE else {}
        )
        enable = port("enable", 1) if self._stalls else None
        values, latency, delay = Pipeline(period, FALSE, enable).run(list(outputs.values()))
        note += f" It takes {latency} cycle{'s' * (latency > 1)}." * bool(latency)
        return Module(
            name,
            note,
            [*inputs, *([enable] if enable and latency else ())],
            dict(zip(outputs, values, strict=True)),
            latency,
            delay,
        )

    def _use(
        self,
        key: Hashable,
        words: Sequence[object],
        note: str,
        operands: dict[str, Bits],
        build: Callable[..., Rounded],
        period: float = 0,
    ) -> Bits:
        if key not in self._modules:
            inputs = [port(name, each.width) for name, each in operands.items()]
            self._modules[key] = self._module(self.name(*words), note, inputs, build(*inputs), period or self.period)
        module = self._modules[key]
        outputs = module(*operands.values(), *[TRUE] * (len(module.inputs) - len(operands)), label=str(words[0]))
        self.saturations += [outputs["saturated"]] if "saturated" in outputs else []
        return outputs["y"]

    def apply(self, x: Any, values: Sequence[Value], period: float = 0) -> Bits:
        """For an op of the real dialect, other than a sum."""
        formats, kind = [each.format for each in values], x.op.partition(".")[2]
        generator, what = _generator_of(x)
        kind = x.data.name if x.op == real.FUNCTION else kind
        return self._use(
            (x.op, x.data, x.dtype, *formats, period),
            (kind, *formats, *[x.dtype] * (x.op != real.COMPARE)),
            f"{what}, from {_listed(formats)} to {x.dtype}.",
            {name: each.bits for name, each in zip("abc", values, strict=False)},
            lambda *inputs: generator(*map(Value, inputs, formats), x.dtype),
            period,
        )

    def total(self, accumulator: Accumulator, terms: Sequence[Sequence[Value]]) -> Bits:
        kinds = tuple(tuple(each.format for each in term) for term in terms)
        operands = {
            f"{name}{n}": x.bits for n, term in zip(count(), terms) for name, x in zip("ab", term, strict=False)
        }

        def build(*inputs: Bits) -> Rounded:
            rest = iter(inputs)
            return Rounded(accumulator.total([[Value(next(rest), each) for each in kind] for kind in kinds]))

        formats = [each for kind in kinds for each in kind]
        note = f"The sum of {len(terms)} terms of {_listed(formats)}, each ai or ai * bi, not yet rounded."
        return self._use((accumulator, kinds), (f"sum{len(terms)}", *formats), note, operands, build)

    def merge(self, accumulator: Accumulator, a: Bits, b: Bits) -> Bits:
        """It lies in a loop, so it is never pipelined."""

        def build(a: Bits, b: Bits) -> Rounded:
            return Rounded(accumulator.merge(a, b))

        return self._use(
            (accumulator, "merge"), ("merge", a.width), "Adds two accumulators.", {"a": a, "b": b}, build, math.inf
        )

    def result(self, accumulator: Accumulator, state: Bits, out: RealFormat) -> Bits:
        note = f"Rounds an accumulator to {out}."
        return self._use(
            (accumulator, out), ("round", state.width, out), note, {"a": state}, lambda a: accumulator.result(a, out)
        )
