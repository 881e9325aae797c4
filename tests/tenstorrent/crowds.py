"""Seeded graphs whose tensors crowd L1, as TTIR text."""

import random

from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent.buffers import l1_capacity

_PARAMETER = "{ttcore.argument_type = #ttcore.argument_type<parameter>}"
_UNARY, _BINARY = ("relu", "tanh", "sigmoid", "neg", "exp", "abs"), ("add", "multiply", "subtract", "maximum")
#: How likely an op is to join two tensors, and to leave its operand for a later op too.
SHAPES = {"chain": (0.0, 0.0), "join": (0.45, 0.0), "fork": (0.3, 0.6), "fork-join": (0.4, 0.35)}


class _Text:
    def __init__(self, chance, rows):
        self.chance, self.rows, self.arguments, self.lines = chance, rows, [], []

    def type(self, width):
        return f"tensor<{self.rows}x{width}xbf16>"

    def input(self, width):
        self.arguments.append(f"%x{len(self.arguments)}: {self.type(width)}")
        return self.arguments[-1].partition(":")[0], width

    def op(self, kind, operands, types, width):
        name, signature = f"%{len(self.lines)}", f"({', '.join(types)}) -> {self.type(width)}"
        self.lines.append(f'{name} = "ttir.{kind}"({", ".join(operands)}) : {signature} loc("op{len(self.lines)}")')
        return name, width

    def widened(self, x, width):
        weight, type = f"%w{len(self.arguments)}", f"tensor<{x[1]}x{width}xbf16>"
        self.arguments.append(f"{weight}: {type} {_PARAMETER}")
        return self.op("matmul", [x[0], weight], [self.type(x[1]), type], width)

    def elementwise(self, x, y=None):
        operands = [x] if y is None else [x, y if y[1] == x[1] else self.widened(y, x[1])]
        kind = self.chance.choice(_BINARY if y else _UNARY)
        return self.op(kind, [each[0] for each in operands], [self.type(x[1])] * len(operands), x[1])


def crowded(seed, board="n150", ops=24, shape="fork-join"):
    """About that many ops. The widest tensor takes a quarter to two thirds of L1, and the narrowest a fourth of it."""
    chance, chip, (joins, forks) = random.Random(seed), BOARDS[board], SHAPES[shape]
    widths = (128, 256, 256, 384, 512)
    text = _Text(chance, int(chance.uniform(0.25, 0.66) * l1_capacity(chip) * chip.cores / 1024) // 32 * 32)
    ends, used = [text.input(chance.choice(widths))], []

    def operand():
        if used and chance.random() < forks:
            return chance.choice(used[-8:])
        if not ends or (shape == "join" and len(ends) < 4 and chance.random() < 0.5):
            return text.input(chance.choice(widths))
        used.append(ends.pop(chance.randrange(len(ends))))
        return used[-1]

    while len(text.lines) + 2 * len(ends) < ops:
        x = operand()
        if ends and chance.random() < joins + 0.1 * (len(ends) - 3):
            used.append(ends.pop(chance.randrange(len(ends))))
            ends.append(text.elementwise(x, used[-1]))
        else:
            ends.append(text.widened(x, chance.choice(widths)) if chance.random() < 0.35 else text.elementwise(x))
    while len(ends) > 1:
        ends.append(text.elementwise(ends.pop(0), ends.pop(0)))
    (name, width), body = ends[0], "\n  ".join(text.lines)
    result = text.type(width)
    return f"func.func @main({', '.join(text.arguments)}) -> {result} {{\n  {body}\n  return {name} : {result}\n}}"
