"""What the user chose for each op, by name or by a glob on module paths."""

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from tilewright.graph.paths import chosen_for, enclosing, matches, require_match, require_paths
from tilewright.ir.definition import TableOp
from tilewright.ir.host import SHOULD_HOIST, WHY_F32
from tilewright.ir.passes import Pass
from tilewright.targets.tenstorrent.buffers import l1_capacity
from tilewright.targets.tenstorrent.options import CardOptions

_DEFAULTS = CardOptions.declarations()


class Precision(NamedTuple):
    weight_dtype: str
    activation_dtype: str
    math_fidelity: str
    fp32_accumulation: bool


def precision_of(op: Operation, options: CardOptions) -> Precision:
    chosen = Precision(*(chosen_for(op, getattr(options, name), _DEFAULTS[name].default) for name in Precision._fields))
    return chosen._replace(activation_dtype="f32") if WHY_F32 in op.attributes else chosen


def l1_limit(options: CardOptions) -> int:
    """The bytes of a core's L1 that a plan may use."""
    capacity, cap = l1_capacity(options.chip), options.l1_cap
    return capacity if cap is None else int(cap * capacity) if cap <= 1 else min(int(cap), capacity)


class MarkNamed(Pass):
    """Tags the ops that ``hoist`` names, before other passes can rewrite them. A name that matches none is a slip."""

    name = "mark-named"
    options: CardOptions

    def apply(self, module: ModuleOp) -> None:
        ops = [each for each in module.walk() if isinstance(each, TableOp)]
        for option in Precision._fields:
            require_paths(option, getattr(self.options, option), ops)
        if not self.options.hoist:
            return
        names = {each: [*enclosing(each), each.name, each.name.removeprefix("ttir.")] for each in ops}
        require_match("hoist", self.options.hoist, {name for each in names.values() for name in each})
        for each in ops:
            if any(matches(glob, names[each]) for glob in self.options.hoist):
                each.attributes[SHOULD_HOIST] = StringAttr("the option hoist names it")
