"""The types of terms on tensors. They come from building each operator in TTIR, so no shape rule is written twice."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.ir import Block, BlockArgument

from tilewright.dtypes import DType, Shape
from tilewright.egraph.rules import Rule
from tilewright.egraph.terms import NAME, NUMBER, Term, evaluate, names_in, subterms
from tilewright.errors import UnsupportedError
from tilewright.graph.algebra.equations import WEIGHTS
from tilewright.graph.algebra.operators import ARITIES, OPERATORS
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.types import tensor_type

#: What a condition may do with sizes and dimensions.
ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "mul", "neg")},
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
}
EVERY_ARITY = ARITIES | {"is_weight": 1}
#: What an operator raises for shapes that it does not suit.
_UNSUITED = ValueError, IndexError, ZeroDivisionError, UnsupportedError


class TensorKind(NamedTuple):
    shape: Shape
    #: Whether it depends only on weights.
    is_weight: bool


class TensorTyping:
    """For tensors of one element type. The type of a setting, such as a dimension, is the setting itself."""

    def __init__(self, dtype: DType, assumptions: Callable[[], Assumptions]) -> None:
        self.types: dict[int, str] = {}
        self._dtype, self._assumptions = dtype, assumptions
        self._words: dict[Hashable, str] = {}
        self._meanings: dict[str, Any] = {}
        self._results: dict[tuple[str, ...], str | None] = {}

    def word_for(self, meaning: Hashable) -> str:
        self._meanings[word := self._words.setdefault((type(meaning), meaning), str(len(self._words)))] = meaning
        return word

    def _build(self, op: str, meanings: Sequence[Any]) -> Any:
        block = Block([end := func.ReturnOp()])
        fixed = {}
        for each in meanings:
            if isinstance(each, TensorKind):
                fixed[block.insert_arg(tensor_type(each.shape, self._dtype), len(block.args))] = each.is_weight
        tensors = map(Tensor, block.args)
        with building(end, UNKNOWN_LOC), assuming(self._assumptions()) as assumed:
            known = len(assumed.conditions)
            result = OPERATORS[op](*(next(tensors) if isinstance(each, TensorKind) else each for each in meanings))
            if any(each.data.kind == "==" for each in list(assumed.conditions)[known:]):
                return None  # two sizes are equal only in the example
        if not isinstance(result, Tensor):
            return result
        used = (each for each in block.args if each.first_use or each is result.value)
        return TensorKind(result.shape, all(fixed[each] for each in used if isinstance(each, BlockArgument)))

    def type_of(self, op: str, args: Sequence[str]) -> str | None:
        if (key := (op, *args)) not in self._results:
            try:
                found = TensorKind((), True) if op == NUMBER else self._build(op, [self._meanings[x] for x in args])
            except _UNSUITED:
                found = None
            self._results[key] = None if found is None else self.word_for(found)
        return self._results[key]

    def is_free(self, word: str | None) -> bool:
        return bool(word and getattr(self._meanings[word], "is_weight", False))

    def _holds(self, test: Term, known: dict[Term, str | None]) -> bool:
        def meaning(term: Term, args: Sequence[Any]) -> str | None:
            if None in args:
                return None
            values = [self._meanings[each] for each in args]
            if term.op == NUMBER:
                return self.word_for(int(term.value))
            if term.op == "is_weight":
                return self.word_for(self.is_free(args[0]))
            if term.op in ON_INTEGERS and not any(isinstance(each, TensorKind) for each in values):
                with assuming(self._assumptions()):
                    return self.word_for(ON_INTEGERS[term.op](*values))
            return self.type_of(term.op, args)

        word = evaluate(test, meaning, {term: each for term, each in known.items() if term.op == NAME})
        return word is not None and self._meanings[word] is True

    def admits(self, rule: Rule, args: Sequence[str]) -> bool:
        given, known = dict(zip(names_in(rule.left), args, strict=True)), dict[Term, str | None]()

        def type_of(term: Term, args: Sequence[Any]) -> str | None:
            return given[term.value] if term.op == NAME else None if None in args else self.type_of(term.op, args)

        left = evaluate(rule.left, type_of, known)
        if not rule.is_users:
            takes_weights_apart = any(self.is_free(known[each]) for each in subterms([rule.left]) if each.args)
            if takes_weights_apart or not all(self.is_free(given[each]) for each in WEIGHTS & given.keys()):
                return False
        if not left or not all(self._holds(each, known) for each in rule.tests):
            return False
        right = evaluate(rule.right, type_of, known)
        return bool(right) and getattr(self._meanings[right], "shape", None) == self._meanings[left].shape  # type: ignore[index]
