"""An e-graph as plain data: what the search starts from, and what it gives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.egraph.terms import Term, evaluate


class Node(NamedTuple):
    """A term whose arguments are classes."""

    op: str
    args: tuple[int, ...] = ()
    value: Any = None


@dataclass
class EGraph:
    """Each class is a list of nodes that are equal. A node that stands in two classes makes those equal too."""

    classes: list[list[Node]] = field(default_factory=list)
    #: Pairs of a class and how it compares with 0, such as ``"gt"``.
    signs: list[tuple[int, str]] = field(default_factory=list)
    _numbers: dict[Term, int] = field(default_factory=dict)

    def new_class(self, *nodes: Node) -> int:
        self.classes.append(list(nodes))
        return len(self.classes) - 1

    def add(self, term: Term) -> int:
        """Gives its class."""
        return evaluate(term, lambda each, args: self.new_class(Node(each.op, tuple(args), each.value)), self._numbers)

    def equate(self, term: Term, other: Term) -> None:
        self.classes[self.add(term)].append(self.classes[self.add(other)][0])
