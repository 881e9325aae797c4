"""What a card must not be given. An op that meets a row runs on the host, and keeps the row's reason."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from tilewright.dtypes import BOOL, F16, I32, DType
from tilewright.graph.hoist import MOVES, SPARSE
from tilewright.graph.rewrite import made_by, used_once
from tilewright.graph.simplify import splat
from tilewright.ir import host, shapes, sparse, ttir, ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.host import DecodeAttention
from tilewright.ir.mesh import per_chip
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import TILE_SIDE, Held
from tilewright.targets.tenstorrent.buffers import l1_capacity
from tilewright.targets.tenstorrent.decoding import INDICES, POSITIONS, is_new_value, is_start, stays_as
from tilewright.targets.tenstorrent.demands.decoding import update_scratch
from tilewright.targets.tenstorrent.generic import generic
from tilewright.targets.tenstorrent.lower.lowerer import LOWERINGS

_POOLS = (ttir.MaxPool2d, ttir.AvgPool2d)
_ON_INTEGERS = {ttir.Add, ttir.Subtract, ttir.Multiply, ttir.Maximum, ttir.Minimum, ttir.Where, ttir.Reshape, ttir.Eq}
_ON_INTEGERS |= {ttir.Ne, ttir.Lt, ttir.Le, ttir.Gt, ttir.Ge, ttir.BitwiseAnd, ttir.BitwiseOr, ttir.BitwiseXor}
_ON_INTEGERS |= {host.TileKernel}
_ON_BOOLS = (*MOVES, *ttir.PREDICATES, ttir.Where, ttir.Typecast, ttir.Maximum, ttir.Minimum, ttir.Max, ttir.Min)
_STEPS = (*host.GENERATION, DecodeAttention)


class Use(NamedTuple):
    """One op, as a row sees it."""

    op: type[TableOp]
    operands: list[Any]
    out: Tensor
    settings: dict[str, Any]
    chip: Chip

    @property
    def data(self) -> list[Tensor]:
        """Its operands and its result, but for indices that the host has checked, and those of a generation step."""
        tensors = [x for x in (*self.operands, self.out) if x is not None and not made_by(x, host.CheckedIndices)]
        is_looked_up = self.op is ttir.Embedding and stays_as(self.operands[0], INDICES)
        return [x for x in tensors if x.dtype is not I32] if is_looked_up or self.op in _STEPS else tensors

    @property
    def integers(self) -> set[DType]:
        return {x.dtype for x in self.data if x.dtype.kind in ("signed", "unsigned")}

    def window(self, name: str) -> tuple[int, ...]:
        return shapes.per_dimension(self.settings[name], 2)


class Limit(NamedTuple):
    #: None stands for all.
    ops: Collection[type[TableOp]] | None
    reason: str
    applies: Callable[[Use], object] = bool


def _wide_padding(use: Use) -> bool:
    pairs = zip(shapes.paddings(use.settings["padding"], 2), use.window("kernel"), strict=True)
    return any(2 * max(pair) > kernel for pair, kernel in pairs)


def _has_too_few_cores(use: Use) -> bool:
    program = (text := use.settings[use.chip.architecture]) and generic(text).program
    return not program or program["columns"] > use.chip.columns or program["rows"] > use.chip.rows


def _overhangs(use: Use) -> bool:
    sizes = shapes.image(use.operands[0].shape, **use.settings)[1:3]
    paddings = shapes.paddings(use.settings["padding"], 2)
    axes = zip(sizes, paddings, use.window("kernel"), use.window("dilation"), strict=True)
    return any((kernel - 1) * dilation >= size + sum(padding) for size, padding, kernel, dilation in axes)


def _may_overwrite_cache(use: Use) -> bool:
    cache = use.operands[0]
    return stays_as(cache, Held("bf16")) and used_once(cache) and is_new_value(use.out, cache)


def _is_fill_or_update(use: Use) -> bool:
    _, values, positions = use.operands
    _, heads, tokens, _ = values.shape
    if is_start(positions):
        return bool(tokens % TILE_SIDE == 0 and tokens <= use.out.shape[2])
    return stays_as(positions, POSITIONS) and tokens == 1 and heads <= TILE_SIDE


def _has_too_many_users(use: Use) -> bool:
    users, *_, size = use.operands[1].shape
    if use.op is DecodeAttention:
        return bool(users > use.chip.cores)
    is_crowded = users > use.chip.cores or update_scratch(users + 1, size) > l1_capacity(use.chip)  # with its shard
    return is_crowded and not is_start(use.operands[2])


def _may_count_in_place(use: Use) -> bool:
    x = use.operands[0]
    is_last = used_once(use.out) and is_new_value(use.out, x)
    return use.settings["by"] == 1 and stays_as(x, POSITIONS, INDICES) and is_last


LIMITS = [
    Limit(
        [host.WriteCache],
        "ttnn writes a cache in place, so it must stay on the card and have no other reader",
        lambda use: not _may_overwrite_cache(use),
    ),
    Limit(
        [host.WriteCache],
        "ttnn writes whole tiles from the start of a cache, or one token of at most 32 heads for each user",
        lambda use: not _is_fill_or_update(use),
    ),
    Limit(
        [host.WriteCache, DecodeAttention],
        "ttnn's decode ops need a core for each user, and room in L1 for them all",
        _has_too_many_users,
    ),
    Limit([host.Visible], "ttnn masks by position only within the fused attention of one token"),
    Limit(
        [host.Advance],
        "ttnn counts only in ones, and in place, in a tensor that stays on the card",
        lambda use: not _may_count_in_place(use),
    ),
    Limit([host.CheckedIndices], "a card would read outside the table at an index that is out of range"),
    Limit([host.Assert], "only the host can fail a call"),
    Limit(ttir.WRITES, "the cache stays on the host, where its owner sees the write"),
    Limit([ttir.Scatter], "ttnn's scatter does not promise the order of repeated indices, or check them"),
    Limit([ttir.Argmax, ttir.Sort, ttir.MaxPool2dWithIndices], "ttnn does not promise torch's index for ties and NaN"),
    Limit(None, "a card has no 64-bit types", lambda use: any(x.dtype.bits == 64 for x in use.data)),
    Limit(None, "ttnn's ops do not take empty tensors", lambda use: any(not x.size for x in use.data)),
    Limit(
        None,
        "of the integer types, only int32 wraps and compares on a card as it should",
        lambda use: use.integers - {I32},
    ),
    Limit(
        None,
        "a card would pass its integers through floats, and round the large ones",
        lambda use: use.integers and use.op not in _ON_INTEGERS,
    ),
    Limit(
        None,
        "Tenstorrent's simulator rejects ttnn's kernel for Wormhole, so nothing shows that it is right",
        lambda use: (
            use.chip.architecture == "wormhole_b0"
            and use.op is not host.TileKernel
            and (use.integers or use.op in (ttir.Gather, ttir.Cumprod))
        ),
    ),
    Limit(
        None,
        "a card holds bools as floats, whose arithmetic is not theirs",
        lambda use: use.op not in _ON_BOOLS and use.out.dtype is BOOL,
    ),
    Limit([ttir.Typecast], "a card has no f16 to round to", lambda use: use.out.dtype is F16),
    Limit(
        None,
        "ttnn reshapes and permutes at most 8 dimensions, and its other ops take 6",
        lambda use: max((x.rank for x in use.data), default=0) > (8 if use.op in (ttir.Reshape, ttir.Permute) else 6),
    ),
    Limit(
        [*ttnn.BINARY, ttir.Where],
        "ttnn broadcasts only the last 5 dimensions",
        lambda use: use.out.rank > 5 and len({x.shape for x in use.data if x.rank}) > 1,
    ),
    Limit(
        [ttir.Pow],
        "ttnn's power tells an odd exponent from an even one only up to 32,767",
        lambda use: not abs(splat(use.operands[1]) or 0) < 1 << 15,
    ),
    Limit([ttir.SliceStatic], "ttnn's slice does not step backwards", lambda use: min(use.settings["step"]) < 0),
    Limit([ttir.Pad], "ttnn's pad does not crop", lambda use: min(use.settings["padding"]) < 0),
    Limit(
        [ttir.Pad, ttir.Gather, ttir.Softmax, *ttnn.SCANS],
        "ttnn's kernel takes at most 4 dimensions",
        lambda use: use.out.rank > 4,
    ),
    Limit([ttir.AvgPool2d], "ttnn's average pool has no dilation", lambda use: max(use.window("dilation")) > 1),
    Limit(_POOLS, "ttnn's pools take padding of at most half the window", _wide_padding),
    Limit(_POOLS, "ttnn's pools need the first window to fit, even in ceil mode", _overhangs),
    Limit([host.TileKernel], "the kernel does not compile for this card, or needs more cores", _has_too_few_cores),
    Limit(
        [host.TileKernel],
        "ttnn cannot convert a tensor to or from an 8-bit float",
        lambda use: any(each.format not in ttnn.FORMATS for each in generic(use.settings[use.chip.architecture]).held),
    ),
]


def refusal(op: Operation, chip: Chip) -> str | None:
    if not isinstance(op, TableOp):
        return "a card has no control flow"
    if isinstance(op, sparse.Kernel):
        return SPARSE
    if (asked := op.attributes.get(host.SHOULD_HOIST)) is not None:
        return asked.data if isinstance(asked, StringAttr) else f"it is tagged {host.SHOULD_HOIST}"
    use = Use(type(op), [value and Tensor(value) for value in op.arguments], Tensor(op.results[0]), op.settings, chip)
    met = (each.reason for each in LIMITS if (each.ops is None or use.op in each.ops) and each.applies(use))
    return next(met, None if use.op in LOWERINGS else "ttnn has no such op")


def refusals(chip: Chip, ops: Sequence[Operation]) -> dict[Operation, str]:
    """Why the host must run some of the ops, which come in order."""
    reasons = {op: reason for op in ops if (reason := refusal(op, chip))}
    convolutions = [op for op in ops if isinstance(op, ttir.Conv2d)]
    differing = per_chip(block) if convolutions and (block := convolutions[0].parent) else set()
    for convolution in (op for op in convolutions if not differing.isdisjoint(op.operands[1:])):
        reasons.setdefault(convolution, "its weights differ by chip, and one set is prepared for the whole mesh")
    return reasons
