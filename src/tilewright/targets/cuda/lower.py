"""Spells a kernel of the block dialect in Tile IR.

The entry takes a pointer for each buffer, one for its status if it may fail, and then the sizes that come at run time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError
from tilewright.ir import block
from tilewright.ir.block import Axis, messages_of, tile_of
from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT, decode, settings_of
from tilewright.ir.types import spec_of
from tilewright.loops.kernel import OVERWRITES
from tilewright.loops.nest import identity
from tilewright.loops.scopes import ScopedBuilder
from tilewright.targets.cuda.gpus import has_dependent_launch
from tilewright.targets.cuda.tile_ir.ops import NO_TMA, OPS, ROWS, Entry
from tilewright.targets.cuda.tile_ir.text import bits_of
from tilewright.targets.cuda.tile_ir.types import (
    PartitionView,
    TensorView,
    Tile,
    Token,
    Type,
    attribute,
    dtype_named,
    type_of,
)
from tilewright.targets.gpu.replay import ALIGNMENT

_SIGNED, _UNSIGNED = {"sign": "signed"}, {"sign": "unsigned"}
#: The ops of `arith` and `math` that have another name here.
_SPELLINGS: dict[str, tuple[str, dict[str, str]]] = {
    **{f"{name}si": (f"{name}i", _SIGNED) for name in ("max", "min", "rem", "shr", "ext")},
    **{f"{name}ui": (f"{name}i", _UNSIGNED) for name in ("max", "min", "rem", "shr", "ext")},
    **{old: (new, {}) for old, new in (("maximumf", "maxf"), ("minimumf", "minf"), ("powf", "fpowf"))},
    **dict.fromkeys(("extf", "truncf"), ("ftof", {})),
    "divsi": ("divi", _SIGNED | {"rounding": ""}),
    "divui": ("divi", _UNSIGNED | {"rounding": ""}),
    "floordivsi": ("divi", _SIGNED | {"rounding": "rounding<negative_inf>"}),
    "sitofp": ("itof", _SIGNED),
    "uitofp": ("itof", _UNSIGNED),
    "fptosi": ("ftoi", _SIGNED),
    "fptoui": ("ftoi", _UNSIGNED),
}
_PREDICATES = {"eq": "equal", "ne": "not_equal", "lt": "less_than", "gt": "greater_than"}
_PREDICATES |= {"le": "less_than_or_equal", "ge": "greater_than_or_equal"}
_ATOMICS = {"addf": "addf", "addi": "add", "maxsi": "max", "minsi": "min", "maxui": "umax", "minui": "umin"}
Axes = tuple[Axis, ...]


class _Laid(NamedTuple):
    """A tile, whose axes may be in any order."""

    value: SSAValue
    axes: Axes = ()


def _shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def _setting(value: Any) -> Attribute:
    return (TEXT if isinstance(value, str) else INT64 if isinstance(value, int) else INT64_ARRAY).encode(value)


def _uses_tensor_cores(op: Operation) -> bool:
    return isinstance(op, block.Product) and (tile_of(op.operands[0]).dtype.bits == 16 or "tf32" in op.properties)


class _Lowering(ScopedBuilder):
    def __init__(self, kernel: func.FuncOp, parameters: Sequence[str], arch: str) -> None:
        self._messages, self._has_products = messages_of(kernel), any(map(_uses_tensor_cores, kernel.walk()))
        elements = [spec_of(each).dtype.name for each in kernel.args] + ["i32"] * bool(self._messages)
        types = [*(Tile(each, is_pointer=True) for each in elements), *[Tile("i32")] * len(parameters)]
        self.block = Block(arg_types=map(attribute, types))
        super().__init__(self.block)
        self._pointers = [
            self._op("assume", [x], type_of(x), divisor=ALIGNMENT) for x in self.block.args[: len(elements)]
        ]
        self._sizes = dict(zip(parameters, self.block.args[len(elements) :], strict=True))
        self._laid = dict[SSAValue, _Laid](zip(kernel.args, map(_Laid, self._pointers), strict=False))
        overwritten = decode(kernel.attributes[OVERWRITES]) if OVERWRITES in kernel.attributes else ()
        #: The result may lie where these do, so a store follows the loads of them.
        self._overwritten, self._loads = {kernel.args[n] for n in overwritten}, list[SSAValue]()
        self._start = self._op("make_token", [], Token())
        if has_dependent_launch(arch):  # it may start before the last kernel has ended
            self._start = self._op("gdc_wait_tko", [self._start], Token())
            self._op("gdc_launch_dependents_tko", [self._start], Token())

    def _op(self, name: str, operands: Sequence[SSAValue], type: Type, **settings: Any) -> SSAValue:
        return self.pure(OPS[name], operands, attribute(type), 0, **{key: _setting(x) for key, x in settings.items()})

    def effect(
        self, name: str, operands: Sequence[SSAValue], *types: Type, body: Block | None = None, **settings: Any
    ) -> list[SSAValue]:
        properties, regions = {key: _setting(x) for key, x in settings.items()}, [Region(body)] if body else []
        return self.add(
            OPS[name].create(
                operands=operands, result_types=[*map(attribute, types)], properties=properties, regions=regions
            )
        )

    def _constant(self, value: Any, element: str, shape: tuple[int, ...] = ()) -> SSAValue:
        return self._op("constant", [], Tile(element, shape), value=bits_of(value, dtype_named(element)))

    def _reshaped(self, value: SSAValue, shape: tuple[int, ...], how: str = "reshape") -> SSAValue:
        old = type_of(value)
        if isinstance(value.owner, OPS["constant"]):
            return self._op("constant", [], Tile(old.element, shape), value=settings_of(value.owner)["value"])
        return value if old.shape == shape else self._op(how, [value], Tile(old.element, shape, old.is_pointer))

    def _arranged(self, laid: _Laid, axes: Sequence[Axis]) -> SSAValue:
        value, own = laid
        if (order := [own.index(axis) for axis in axes if axis in own]) != sorted(order):
            type = Tile(type_of(value).element, _shape([own[n] for n in order]))
            value = self._op("permute", [value], type, order=order)
        value = self._reshaped(value, tuple(axis.size if axis in own else 1 for axis in axes))
        return self._reshaped(value, _shape(axes), "broadcast")

    def _along(self, operands: Sequence[SSAValue], axes: Sequence[Axis]) -> list[SSAValue]:
        return [self._arranged(self._laid[each], axes) for each in operands]

    def _order(self, operands: Sequence[SSAValue], axes: Axes) -> Axes:
        """That of an operand which has them all, so that it need not move."""
        return next((own for each in operands if len(own := self._laid[each].axes) == len(axes)), axes)

    def _apply(self, op: str, operands: Sequence[SSAValue], dtype: DType, predicate: str = "") -> SSAValue:
        name, settings = _SPELLINGS.get(short := op.partition(".")[2], (short, {}))
        if name not in ROWS:
            raise UnsupportedError(f"Tile IR has no op for {op}")
        if predicate:
            kind = (
                {"ordering": "ordered" if predicate[0] == "o" else "unordered"}
                if name == "cmpf"
                else _UNSIGNED
                if predicate[0] == "u"
                else _SIGNED
            )
            settings = {"predicate": _PREDICATES[predicate[-2:]], **kind}
        return self._op(name, operands, Tile(dtype.name, type_of(operands[0]).shape), **settings)

    def _map(self, op: Operation, dtype: DType, axes: Axes) -> _Laid:
        settings, operands = settings_of(op), self._along(op.operands, axes := self._order(op.operands, axes))
        return _Laid(
            self._apply(settings["function"], operands, dtype, settings.get("predicate", ""))
            if settings
            else operands[0],
            axes,
        )

    def _pointer(self, base: SSAValue, offsets: SSAValue) -> SSAValue:
        shape = type_of(offsets).shape
        pointers = self._reshaped(self._reshaped(base, (1,) * len(shape)), shape, "broadcast")
        is_zero = isinstance(offsets.owner, OPS["constant"]) and not settings_of(offsets.owner)["value"]
        return pointers if is_zero else self._op("offset", [pointers, offsets], type_of(pointers))

    def _view(self, op: Operation, operands: Sequence[SSAValue], axes: Axes) -> tuple[SSAValue, list[SSAValue], Axes]:
        """The partition, a tile's indices in it, and the order of that tile's axes."""
        (buffer, start, *rest), sizes, numbers = (
            (self._laid[x].value for x in operands),
            dict(axes),
            settings_of(op)["axes"],
        )
        known = {x: settings_of(x.owner)["value"] for x in rest if isinstance(x.owner, OPS["constant"])}
        shape, strides = rest[1::3], rest[2::3]
        type = TensorView(type_of(buffer).element, tuple(map(known.get, shape)), tuple(map(known.get, strides)))
        view = self._op(
            "make_tensor_view", [self._pointer(buffer, start), *(x for x in shape + strides if x not in known)], type
        )
        tiles = PartitionView(tuple(sizes.get(number, 1) for number in numbers), type, isinstance(op, block.Load))
        return (
            self._op("make_partition_view", [view], tiles),
            rest[::3],
            tuple(Axis(n, sizes[n]) for n in numbers if n in sizes),
        )

    def _tma(self, axes: Axes) -> str:
        """The accelerator needs descriptors and warps of its own, which pay only for the tensor cores' matrices."""
        return "" if self._has_products and len(axes) > 1 else NO_TMA

    def _read(self, name: str, buffer: SSAValue, operands: Sequence[SSAValue], type: Tile, **settings: str) -> SSAValue:
        value, token = self.effect(name, [self._start, *operands], type, Token(), body=None, **settings)
        self._loads += [token] * (buffer in self._overwritten)
        return value

    def _load(self, op: Operation, dtype: DType, axes: Axes) -> _Laid:
        view, indices, axes = self._view(op, op.operands, axes)
        value = self._read(
            "load_view_tko", op.operands[0], [view, *indices], Tile(dtype.name, type_of(view).tile), tma=self._tma(axes)
        )
        return _Laid(self._reshaped(value, _shape(axes)), axes)

    def _gather(self, op: Operation, dtype: DType, axes: Axes) -> _Laid:
        (offsets, mask), type = self._along(op.operands[1:], axes), Tile(dtype.name, _shape(axes))
        operands = (
            self._pointer(self._laid[op.operands[0]].value, offsets),
            mask,
            self._constant(0, dtype.name, type.shape),
        )
        return _Laid(self._read("load_ptr_tko", op.operands[0], operands, type), axes)

    def _after_loads(self) -> SSAValue:
        return self._op("join_tokens", self._loads, Token()) if len(self._loads) > 1 else (*self._loads, self._start)[0]

    def _store(self, op: Operation) -> None:
        view, indices, axes = self._view(op, op.operands[1:], tile_of(op.operands[0]).axes)
        value = self._reshaped(self._along(op.operands[:1], axes)[0], type_of(view).tile)
        self.effect("store_view_tko", [self._after_loads(), value, view, *indices], Token(), tma=self._tma(axes))

    def _scatter(self, op: Operation) -> None:
        value, buffer, *where = op.operands
        value, offsets, mask = self._along(
            [value, *where], sorted({x for each in (value, *where) for x in tile_of(each).axes})
        )
        operands = self._after_loads(), self._pointer(self._laid[buffer].value, offsets), value, mask
        if combiner := settings_of(op).get("combiner"):
            self.effect(
                "atomic_rmw_tko", operands, type_of(value), Token(), mode=_ATOMICS[combiner.removeprefix("arith.")]
            )
        else:
            self.effect("store_ptr_tko", operands, Token())

    def _fail_if(self, op: Operation) -> None:
        """An assertion of Tile IR's own would leave the CUDA context unusable."""
        shape = type_of(failed := self._laid[op.operands[0]].value).shape
        status = self._constant(self._messages.index(settings_of(op)["message"]) + 1, "i32", shape)
        pointer = self._pointer(self._pointers[-1], self._constant(0, "i32", shape))
        self.effect("atomic_rmw_tko", [self._start, pointer, status, failed], type_of(status), Token(), mode="max")

    def _product(self, op: Operation, dtype: DType, axes: Axes) -> _Laid:
        left, right = (set(tile_of(each).axes) for each in op.operands[:2])
        groups = left & right & {*axes}, left - right, right - left, left - {*axes}
        batch, rows, columns, terms = map(sorted, groups)

        def matrix(operand: SSAValue, *sides: list[Axis]) -> SSAValue:
            sides = (batch, *sides) if batch else sides
            (value,) = self._along([operand], [axis for side in sides for axis in side])
            return self._reshaped(value, tuple(math.prod(_shape(side)) for side in sides))

        factors = [matrix(op.operands[0], rows, terms), matrix(op.operands[1], terms, columns)]
        if settings_of(op).get("tf32"):
            factors = [self._op("ftof", [each], Tile("tf32", type_of(each).shape)) for each in factors]
        sums, axes = matrix(op.operands[2], rows, columns), (*batch, *rows, *columns)
        return _Laid(self._reshaped(self._op("mmaf", [*factors, sums], type_of(sums)), _shape(axes)), axes)

    def _reduce(self, op: Operation, dtype: DType, kept: Axes) -> _Laid:
        (value, axes), combiner = self._laid[op.operands[0]], settings_of(op)["combiner"]
        for axis in reversed([each for each in axes if each not in kept]):
            with self.scope([attribute(Tile(dtype.name))] * 2, guarded=True) as body:
                self.effect("yield", [self._apply(combiner, body.args, dtype)])
            dim, axes = axes.index(axis), tuple(each for each in axes if each != axis)
            start = bits_of(identity(combiner, dtype), dtype)
            (value,) = self.effect(
                "reduce", [value], Tile(dtype.name, _shape(axes)), body=body, dim=dim, identity=start
            )
        return _Laid(value, axes)

    def _loop(self, op: Operation) -> None:
        inner, orders, loads = op.regions[0].block, [(), *(tile_of(each).axes for each in op.results)], [*self._loads]
        count, *starts = (self._arranged(self._laid[x], axes) for x, axes in zip(op.operands, orders, strict=True))
        with self.scope([each.type for each in (count, *starts)], guarded=True) as body:
            self._laid.update(zip(inner.args, map(_Laid, body.args, orders), strict=True))
            ends = zip(self.lower(inner), orders[1:], strict=True)
            self.effect("continue", [self._arranged(self._laid[x], axes) for x, axes in ends])
        bounds, self._loads = (self._constant(0, "i32"), count, self._constant(1, "i32")), loads
        results = self.effect("for", [*bounds, *starts], *map(type_of, starts), body=body)
        self._laid.update(zip(op.results, map(_Laid, results, orders[1:]), strict=True))

    def _simple(self, op: Operation, dtype: DType, axes: Axes) -> _Laid:
        type, settings = Tile(dtype.name, _shape(axes)), settings_of(op)
        if isinstance(op, block.Id):
            return _Laid(self.effect("get_tile_block_id", [], type, type, type)[0])
        if isinstance(op, block.Multiple):
            return _Laid(self._op("assume", [self._laid[op.operands[0]].value], type, divisor=settings["of"]))
        if isinstance(op, block.Lanes):
            return _Laid(self._op("iota", [], type), axes)
        return _Laid(
            self._sizes[settings["of"]] if isinstance(op, block.Size) else self._constant(settings["value"], dtype.name)
        )

    def lower(self, body: Block) -> Sequence[SSAValue]:
        """Gives what it yields."""
        *ops, end = body.ops
        for op in ops:
            if type(op) in _STATEMENTS:
                _STATEMENTS[type(op)](self, op)
            else:
                self._laid[op.results[0]] = _VALUES.get(type(op), _Lowering._simple)(self, op, *tile_of(op.results[0]))
        return end.operands


_STATEMENTS: dict[type, Callable[..., None]] = {
    block.Store: _Lowering._store,
    block.Scatter: _Lowering._scatter,
    block.FailIf: _Lowering._fail_if,
    block.Loop: _Lowering._loop,
}
_VALUES: dict[type, Callable[..., _Laid]] = {
    block.Map: _Lowering._map,
    block.Load: _Lowering._load,
    block.Gather: _Lowering._gather,
    block.Product: _Lowering._product,
    block.Reduce: _Lowering._reduce,
}


def entry_of(kernel: func.FuncOp, symbol: str, parameters: Sequence[str], arch: str) -> Operation:
    lowering = _Lowering(kernel, parameters, arch)
    lowering.lower(kernel.body.block)
    lowering.effect("return", [])
    for op in reversed([op for op in lowering.block.walk() if isinstance(op, OPS["constant"])]):
        if not op.results[0].first_use:
            op.detach()
    hints = ("occupancy", block.OCCUPANCY), ("num_worker_warps_per_cta", block.WARPS)
    properties = {name: kernel.attributes[key] for name, key in hints if key in kernel.attributes}
    properties |= {"symbol": TEXT.encode(symbol), "arch": TEXT.encode(arch)}
    return Entry.create(properties=properties, regions=[Region(lowering.block)])
