"""The driver for TTIR rewrites, with common subexpressions merged and dead code removed as it goes.

A rule takes an op's result and operands as tensors, and its settings by keyword. It returns what replaces the results,
or None. Ops are visited in order, and those that a rule builds are visited before the next, so one sweep is linear.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects import func
from xdsl.ir import Block, Operation

from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.host import must_run
from tilewright.ir.locations import fused, module_path
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.types import spec_of

_MOST_GROWTH = 10_000  # visits for each op, beyond which the rules must be going round in a circle
_PRODUCTS = (ttir.Matmul, ttir.Linear, ttir.Conv2d, ttir.Conv3d, ttir.ConvTranspose2d, ttir.Attention)
_LAYERS = (*_PRODUCTS, ttir.Softmax, ttir.LayerNorm, ttir.RMSNorm, ttir.Gelu)
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


class OpTable(dict[type[Operation], Callable[..., _T]]):
    """One function for each kind of op."""

    def on(self, *ops: type[Operation]) -> Callable[[_F], _F]:
        """A decorator that enters a function for these ops."""

        def enter(row: _F) -> _F:
            self.update(dict.fromkeys(ops, row))
            return row

        return enter


class Rules(dict[type[Operation], list[Callable[..., Any]]]):
    """For each kind of op, the rules to try, in the order in which they were entered."""

    def on(self, *ops: type[Operation]) -> Callable[[_F], _F]:
        """A decorator that enters a rule for these ops."""

        def enter(rule: _F) -> _F:
            for op in ops:
                self.setdefault(op, []).append(rule)
            return rule

        return enter

    def only(self, *ops: type[Operation]) -> "Rules":
        return Rules({op: [*self[op]] for op in ops})


class Made(NamedTuple):
    """How a tensor was made."""

    op: type[TableOp]
    operands: list[Any]
    settings: dict[str, Any]


def made_by(tensor: Tensor | None, *ops: type[TableOp]) -> Made | None:
    """The op that gave the tensor, if it is one of these or if none are named."""
    op = tensor and tensor.value.owner
    if not isinstance(op, TableOp) or (ops and type(op) not in ops):
        return None
    return Made(type(op), [value and Tensor(value) for value in op.arguments], op.settings)


def operand_of(tensor: Tensor | None, op: type[TableOp]) -> Tensor | None:
    """The first operand of the op that gave the tensor, if that op is of this kind."""
    made = made_by(tensor, op)
    return made and made.operands[0]


def kind_of(tensor: Tensor) -> type[TableOp]:
    op = tensor.value.owner
    assert isinstance(op, TableOp)
    return type(op)


def used_once(tensor: Tensor) -> bool:
    return tensor.value.has_one_use()


def is_dead(op: Operation) -> bool:
    return bool(op.results) and not any(result.first_use for result in op.results) and not must_run(op)


def _erase(op: Operation, replaced: Operation | None = None) -> list[Operation]:
    """Removes the op if it is dead or has been replaced, and those that only it used. Gives those that it removed."""
    pending, erased = [op], []
    while pending:
        op = pending.pop()
        if op.parent is not None and (op is replaced or is_dead(op)):
            makers = (operand.owner for each in op.walk() for operand in each.operands)
            pending += [each for each in makers if isinstance(each, Operation) and not op.is_ancestor(each)]
            op.parent.erase_op(op)
            erased.append(op)
    return erased


def _hand_down(erased: Sequence[Operation], built: Sequence[Operation]) -> None:
    """A layer that is merged into another op keeps its module path and its tags, since options name it by those."""
    layers = sorted((op for op in erased if isinstance(op, _LAYERS)), key=lambda op: not isinstance(op, _PRODUCTS))
    for heir in (op for op in built if layers and isinstance(op, _LAYERS)):
        for layer in layers:
            heir.attributes = layer.attributes | heir.attributes
        if any(module_path(layer.location) != module_path(heir.location) for layer in layers):
            heir.location = fused(op.location for op in (*layers, heir))


def _key(op: Operation) -> Hashable:
    return (
        type(op),
        *op.operands,
        *op.regions,
        *op.properties.items(),
        *op.attributes.items(),
        *map(spec_of, op.results),
    )


def _replacement(op: TableOp, rules: Sequence[Rules]) -> Sequence[Tensor] | None:
    applicable = [rule for table in rules for rule in table.get(type(op), ())]
    if not applicable:
        return None
    operands, settings = [value and Tensor(value) for value in op.arguments], op.settings
    with building(op, op.location), blaming(op.name, op.location):
        for rule in applicable:
            if (built := rule(Tensor(op.results[0]), *operands, **settings)) is not None:
                new = [built] if isinstance(built, Tensor) else built
                for old, tensor in zip(op.results, new, strict=True):
                    if spec_of(old) != spec_of(tensor.value):
                        raise ValueError(f"gives {spec_of(tensor.value)}, not {spec_of(old)}")
                return new
    return None


def _sweep(block: Block, rules: Sequence[Rules]) -> None:
    seen: dict[Hashable, Operation] = {}
    for op in reversed(list(block.ops)):
        _erase(op)
    pending = list(block.ops)[::-1]
    patience = _MOST_GROWTH * len(pending)
    while pending:
        op, patience = pending.pop(), patience - 1
        assert patience >= 0, f"the rules for {op.name} undo each other"
        for region in op.regions if op.parent and not isinstance(op, TableOp) else ():
            _sweep(region.block, rules)
        if not isinstance(op, TableOp) or op.parent is None:
            continue
        before, key = op.prev_op, _key(op)
        twin = seen.get(key)
        new = [Tensor(result) for result in twin.results] if twin and twin.parent else _replacement(op, rules)
        built: list[Operation] = []
        while (previous := (built[-1] if built else op).prev_op) is not before:
            assert previous is not None
            built.append(previous)
        if new is None:
            seen[key] = op
        else:
            for old, tensor in zip(op.results, new, strict=True):
                old.replace_all_uses_with(tensor.value)
        for each in built:  # such as a request to hoist it
            each.attributes.update(op.attributes)
        _hand_down(_erase(op, None if new is None else op), built)
        for each in built:
            _erase(each)
        pending += built


def rewrite(function: func.FuncOp, *rules: Rules) -> None:
    _sweep(function.body.block, rules)
