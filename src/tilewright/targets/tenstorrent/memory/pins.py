"""The places that a user gives ops' results. Where an op cannot write or read one, a copy goes between."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.errors import OptionError
from tilewright.graph.paths import enclosing, matching, require_match
from tilewright.ir import ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import entries
from tilewright.ir.locations import at, module_path
from tilewright.ir.passes import Pass
from tilewright.ir.ttnn import BLOCK, DRAM, HEIGHT, L1, TILE, TTNN_CALLS, WIDTH, HeldAttr, Place, held_of
from tilewright.targets.tenstorrent.buffers import divide_up, most_shards
from tilewright.targets.tenstorrent.demands import Refusal, site_of
from tilewright.targets.tenstorrent.memory.apply import copy_to_dram
from tilewright.targets.tenstorrent.memory.lifetimes import buffer_of
from tilewright.targets.tenstorrent.memory.read import pin_of
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.phases import crosses_phases, phases_of

_CONVERSIONS = (*ttnn.UPLOADS, ttnn.ToLayout, ttnn.Typecast, ttnn.Permute, ttnn.Reshape)
_HINT = "the ops are those of the report, where an activation may be part of the op before it"


def _wanted(ops: Sequence[TableOp], layouts: Mapping[str, str]) -> dict[object, str]:
    """A path leaves out the ops that only convert tensors for another of that path, unless it asks for DRAM."""
    working = {module_path(op.location) for op in ops if not isinstance(op, _CONVERSIONS)}
    named: dict[str, list[tuple[TableOp, bool]]] = defaultdict(list)
    for op in ops:
        for path in enclosing(op):
            named[path].append((op, isinstance(op, _CONVERSIONS) and module_path(op.location) in working))
        for kind in (op.name, *["ttnn.matmul"] * isinstance(op, ttnn.Linear)):
            named[kind].append((op, False))
            named[kind.removeprefix("ttnn.")].append((op, False))
    require_match("layouts", layouts, named, _HINT)
    return {
        buffer_of(op.results[0]).owner: layout
        for glob, layout in layouts.items()
        for name in matching(glob, named)
        for op, only_converts in named[name]
        if layout == DRAM.kind or not only_converts
    }


def _impossible(op: Operation, wanted: object, why: str) -> OptionError:
    return OptionError(f"layouts puts the result of {op.name}{at(op.location)} in {wanted}, and {why}")


def _place(op: TableOp, wanted: str, chip: Chip) -> Place:
    kind, counts = wanted.partition(":")[0], [int(each) for each in re.findall(r"\d+", wanted.partition(":")[2])]
    if kind in (DRAM.kind, L1.kind):
        return Place(kind)
    site = site_of(op, chip)
    if site.out.held.layout != TILE:
        raise _impossible(op, wanted, "only tiles are sharded: this result is row-major")
    if not counts and (own := site.shards()) and own.kind == kind:
        return own
    most = most_shards(kind, chip)
    asked = most if not counts else counts if kind == BLOCK else [1 if each == 1 else counts[0] for each in most]
    if any(count > limit for count, limit in zip(asked, most, strict=True)):
        raise _impossible(op, wanted, f"{chip.name} has {chip.rows}x{chip.columns} cores")
    # Shards are whole tiles, so some of the cores may be left with none.
    rows, columns = (divide_up(tiles, divide_up(tiles, n)) for tiles, n in zip(site.out.tile_grid, asked, strict=True))
    if kind == BLOCK and 1 in (rows, columns):
        kind = HEIGHT if columns == 1 else WIDTH
    return Place(kind, rows, columns)


def _takes(op: TableOp, chip: Chip, count: int, out: Place) -> bool:
    """With its first ``count`` operands where they are pinned, and the rest in DRAM."""
    places = [(position < count and pin_of(value)) or DRAM for position, value in enumerate(op.arguments)]
    try:
        site_of(op, chip).placed(places, out).kernels()
    except Refusal:
        return False
    return True


def _pin(op: TableOp, place: Place) -> None:
    op.attributes[ttnn.PINNED] = HeldAttr(held_of(op.results[0])._replace(place=place))  # type: ignore[union-attr]


def _serve(op: TableOp, place: Place | None, chip: Chip) -> None:
    result = op.results[0]
    if place and _takes(op, chip, 0, place):
        _pin(op, place)
    elif place:
        Rewriter.insert_op(copy := copy_to_dram(result, op), InsertPoint.after(op))
        result.replace_uses_with_if(copy.results[0], lambda use: use.operation is not copy)
        _pin(copy, place)
    given = [position for position, value in enumerate(op.arguments) if value is not None]
    for index, position in enumerate(given):
        if not _takes(op, chip, position + 1, pin_of(result) or DRAM):
            Rewriter.insert_op(copy := copy_to_dram(op.operands[index], op), InsertPoint.before(op))
            op.operands[index] = copy.results[0]


class PinLayouts(Pass):
    """Places the results that the option `layouts` names."""

    name = "pin-layouts"
    takes = TTNN_CALLS
    options: CardOptions

    def apply(self, module: ModuleOp) -> None:
        layouts, chip, main = self.options.layouts, self.options.chip, entries(module)[0]
        if not layouts:
            return
        ops = [each for each in main.body.block.ops if isinstance(each, TableOp) and type(each) not in ttnn.ON_HOST]
        wanted = _wanted([each for each in ops if held_of(each.results[0])], layouts)
        wanted = {each: place for each, place in wanted.items() if not isinstance(each, ttnn.IN_PLACE)}
        phases = phases_of(main) if self.options.trace else {}
        for each in ops:
            if phases and wanted.get(each, "dram") != "dram" and crosses_phases(each, phases):
                raise _impossible(each, wanted[each], "a trace takes it in or gives it out, which is done in DRAM")
        for each in ops:
            if buffer_of(each.results[0]) is each.results[0]:
                _serve(each, _place(each, wanted[each], chip) if each in wanted else None, chip)
