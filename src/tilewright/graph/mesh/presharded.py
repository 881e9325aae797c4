"""Arguments that the caller has sharded beforehand, and results that stay sharded."""

from collections.abc import Collection
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import DictionaryAttr, StringAttr
from xdsl.ir import Attribute, Block, SSAValue

from tilewright.dtypes import Shape
from tilewright.ir import mesh
from tilewright.ir.definition import INT32_ARRAY, INT64, decode
from tilewright.ir.functions import IN_PLACE, NAME, make_function, returned, tags_of, updates
from tilewright.ir.tensor import Tensor, building

#: On a function for several chips: its `Presharded`.
PRESHARDED = "tilewright.presharded"


class Presharded(NamedTuple):
    mesh: Shape
    #: The positions of those whose type is that of one chip's shard.
    arguments: Shape
    results: Shape

    def encode(self) -> Attribute:
        return DictionaryAttr({key: INT32_ARRAY.encode(value) for key, value in self._asdict().items()})


def presharded(function: func.FuncOp) -> Presharded | None:
    if not isinstance(fields := function.attributes.get(PRESHARDED), DictionaryAttr):
        return None
    return Presharded(*(tuple(decode(fields.data[key])) for key in Presharded._fields))


def with_argument_per_chip(function: func.FuncOp, layout: Presharded, arguments: Collection[int]) -> func.FuncOp:
    """A copy that takes each of those arguments once for each chip, and so gives each presharded result."""
    chips, block, written = (layout.mesh[0], layout.mesh[1]), Block([end := func.ReturnOp()]), updates(function)
    count = chips[0] * chips[1]
    spread = {*layout.results, *(result for result, position in written.items() if position in arguments)}
    firsts = [sum(count if n in spread else 1 for n in range(result)) for result in range(len(returned(function)))]
    values, tags = dict[SSAValue, SSAValue](), []
    with building(end, function.location):
        for old, tag in zip(function.args, tags_of(function), strict=True):
            is_list = old.index in arguments
            given = [Tensor(block.insert_arg(old.type, len(block.args))) for _ in range(count if is_list else 1)]
            values[old] = (mesh.from_list(given, chips) if is_list else given[0]).value
            for chip in range(len(given)):
                tags.append(own := dict(tag))
                if is_list:
                    own[NAME] = StringAttr(f"{decode(tag[NAME])}.{chip}")
                if IN_PLACE in tag:
                    own[IN_PLACE] = INT64.encode(firsts[decode(tag[IN_PLACE])] + chip)
        for op in list(function.body.block.ops)[:-1]:
            block.insert_op_before(op.clone(values), end)
        results = [
            each.value
            for number, x in enumerate(Tensor(values[old]) for old in returned(function))
            for each in (mesh.to_list(x, chips) if number in spread else [x])
        ]
    end.detach()
    return make_function(function.sym_name.data, block, results, public=True, tags=tags)
