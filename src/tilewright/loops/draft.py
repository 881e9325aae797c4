"""A schedule that is being written."""

from collections.abc import Iterable
from typing import Any

from xdsl.ir import Operation

from tilewright.ir import schedule
from tilewright.ir.definition import TableOp
from tilewright.ir.keywords import with_settings
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import parse

Formula = int | str


def ceil(size: int, step: int) -> int:
    return -(-size // step)


def evenly(size: int, most: int, multiple: int = 1) -> int:
    """A tile of about ``most`` that leaves the last one as full as it can be."""
    return min(ceil(ceil(size, ceil(size, max(most, 1))), multiple) * multiple, ceil(size, multiple) * multiple)


def tile_sizes(size: int, multiple: int = 1, most: int | None = None) -> set[int]:
    """Even tiles of about each power of two."""
    found = {evenly(size, multiple << power, multiple) for power in range(size.bit_length() + 1)}
    return {each for each in found if most is None or each <= most}


class Draft:
    def __init__(self) -> None:
        self.ops: list[Operation] = []
        self._values: dict[str, int] = {}

    def add(self, op: type[TableOp], **settings: Any) -> None:
        """A formula that has no knob in it is written as its value."""
        fixed = (key for key, value in settings.items() if isinstance(value, str) and key in _FORMULAS)
        settings |= {key: self.value(settings[key]) for key in list(fixed) if not parse(settings[key]).names()}
        self.ops.append(with_settings(op, **settings))

    def knob(self, name: str, value: int, choices: Iterable[int]) -> Formula:
        """What stands for it in a formula. Where there is no choice, there is no knob."""
        if name not in self._values:
            if len(offered := sorted({value, *choices})) == 1:
                return value
            self._values[name] = value
            self.add(schedule.Knob, name=name, value=value, choices=offered)
        return name

    def order(self, name: str, loops: int, movable: Iterable[int]) -> list[Formula]:
        """Of so many loops: a knob moves one of them within all the others."""
        if isinstance(last := self.knob(name, loops - 1, movable), int):
            return list(range(loops))
        return [*(f"{place} + ({last} <= {place})" for place in range(loops - 1)), last]

    def value(self, formula: Formula) -> Any:
        """With each knob at its default."""
        return formula if isinstance(formula, int) else Evaluator(self._values)(parse(formula))

    def require(self, holds: str, because: str) -> None:
        if parse(holds).names():
            self.add(schedule.Constraint, holds=holds, because=because)

    def fit(self, formula: str, room: int, because: str) -> None:
        """Some shapes have no schedule that fits a cache. Then none may need more of it than the default does."""
        self.require(f"{formula} <= {max(room, self.value(formula))}", because)


def product(*factors: Formula) -> str:
    return " * ".join(str(factor) for factor in factors if factor != 1) or "1"


def listed(formulas: Iterable[Formula]) -> str:
    return f"[{', '.join(map(str, formulas))}]"


_FORMULAS = ("size", "width", "factor", "order")
