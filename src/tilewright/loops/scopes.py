"""Builds ops in nested blocks. Each pure op is built once, as far out as its operands allow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xdsl.ir import Attribute, Block, Operation, SSAValue

Values: TypeAlias = list[SSAValue]


@dataclass
class Scope:
    block: Block
    #: The outermost scope that a load may move to: it stays under any condition that guards it.
    floor: int
    built: dict[Any, SSAValue] = field(default_factory=dict)


class ScopedBuilder:
    """An op with regions joins its block only once they are built, so appending to an outer block hoists."""

    def __init__(self, block: Block) -> None:
        self.scopes = [Scope(block, 0)]
        self._depths: dict[SSAValue, int] = {}
        #: No op moves out of this scope.
        self._pinned = 0

    def depth(self, value: SSAValue) -> int:
        return self._depths.get(value, 0)

    def add(self, op: Operation, depth: int | None = None) -> Values:
        """Appends an op, by default to the innermost scope."""
        depth = len(self.scopes) - 1 if depth is None else depth
        self.scopes[depth].block.add_op(op)
        self._depths.update(dict.fromkeys(op.results, depth))
        return list(op.results)

    def pure(
        self, op: type[Operation], operands: Sequence[SSAValue], type: Attribute, floor: int = 0, **properties: Any
    ) -> SSAValue:
        depth = max([floor, self._pinned, *map(self.depth, operands)])
        key = op, *operands, id(type), *map(id, properties.values())  # the op keeps these attributes alive
        built = self.scopes[depth].built
        if key not in built:
            built[key] = self.add(op.create(operands=operands, result_types=[type], properties=properties), depth)[0]
        return built[key]

    @contextmanager
    def scope(self, types: Sequence[Attribute] = (), *, guarded: bool) -> Iterator[Block]:
        """A new innermost block. It is ``guarded`` unless it is sure to run."""
        block, depth = Block(arg_types=types), len(self.scopes)
        self._depths.update(dict.fromkeys(block.args, depth))
        self.scopes.append(Scope(block, depth if guarded else self.scopes[-1].floor))
        yield block
        self.scopes.pop()


def remove_unused(body: Block) -> None:
    """For a dialect in which an op that has results and no region has no effect."""
    for op in reversed(list(body.walk())):
        if op.results and not op.regions and not any(result.first_use for result in op.results):
            op.detach()
            op.drop_all_references()
