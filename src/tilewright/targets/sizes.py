"""For code that takes its sizes at run time: the shapes of a call, as formulas. Evaluating them takes no compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from tilewright.dtypes import Spec
from tilewright.runtime.executable import Entries


def evaluator(sizes: Mapping[str, int]) -> Callable[[str], int]:
    from tilewright.ir.parameters.evaluator import Evaluator
    from tilewright.ir.parameters.expression import parse

    evaluate = Evaluator(sizes)
    return cache(lambda text: evaluate(parse(text, is_ours=True)))


@dataclass(frozen=True)
class Shapes:
    #: In the order in which the code takes their values.
    parameters: list[str]
    #: What the code has taken for granted.
    conditions: list[str]
    #: A shape that is fixed is left empty.
    arguments: list[list[str]]
    results: list[list[str]]

    def specs_at(self, value: Callable[[str], int], entries: Entries) -> tuple[list[Spec], list[Spec]] | None:
        """Those of the arguments and the results; or None, if a condition is broken."""

        def specs(old: list[Spec], shapes: list[list[str]]) -> list[Spec]:
            pairs = zip(old, shapes, strict=True)
            return [Spec(tuple(map(value, shape)), spec.dtype) if shape else spec for spec, shape in pairs]

        try:
            if not all(map(value, self.conditions)):
                return None
        except ValueError:
            return None
        return specs(entries.arguments, self.arguments), specs(entries.results, self.results)
