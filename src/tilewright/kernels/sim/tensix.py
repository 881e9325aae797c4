"""The unpacker, the FPU, the SFPU and the packer. Each of a compute kernel's threads does its own part of a call."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import KernelError
from tilewright.ir import metalium_calls as calls
from tilewright.ir.chips import CYCLES_PER_MULTIPLY, PHASES
from tilewright.ir.ttkernel import MATH, PACK, UNPACK, name_of
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.kernels.configuration import PARTS, STARTUP, UNKNOWN, Need, SetupCall, effects, needs
from tilewright.kernels.formats import FACE_SIDE, decode_rows, decode_tiles, encode_rows, encode_tiles
from tilewright.kernels.sim import formulas
from tilewright.kernels.sim.actors import Waiting, handles
from tilewright.kernels.sim.buffers import RingBuffer
from tilewright.kernels.sim.dst import Tile
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.machine import Processor, Unpacked
from tilewright.runtime.arrays import Array

_SRC_BANKS = 2
_UNPACK_BYTES_A_CYCLE, _PACK_BYTES_A_CYCLE, _SFPU_CYCLES = 64, 64, 256
_TILE = TILE_SIDE, TILE_SIDE
_BLOCKS = [op.word() for op in calls.BLOCKS]


handles("tile_regs_acquire", wait=lambda t: t.core.dst.until_released(t))(lambda t: t.core.dst.acquire(t))
handles("tile_regs_commit")(lambda t: t.core.dst.commit(t))
handles("tile_regs_wait", wait=lambda t: t.core.dst.until_committed(t))(lambda t: t.core.dst.wait(t))
handles("tile_regs_release")(lambda t: t.core.dst.release(t))


_REGISTERS = {"srca": "SrcA", "srcb": "SrcB", "pack": "the packer"}


@handles(*(op.word() for op in calls.CONFIGURING))
def _configure(t: Processor, *_: Any) -> None:
    if t.op not in (known := t.core.machine.effects):
        known[t.op] = effects(SetupCall(t.op.word(), tuple(t.op.arguments)))
    if "srca" not in t.configuration and not isinstance(t.op, STARTUP) and known[t.op].keys() & {"mode", *_REGISTERS}:
        raise t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()} first", hint=f"call {STARTUP.word()} before it")
    t.configuration |= known[t.op]
    t.configured_at |= dict.fromkeys(known[t.op], t.op)


def _unmet(t: Processor, need: Need, found: Hashable) -> KernelError:
    notes = [(t.configured_at[need.part], "it was last set here")] if need.part in t.configured_at else []
    if need.call is None:
        return t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()} after {found}", *notes, hint="call its uninit first")
    spelled = (name_of(x.owner) if hasattr(x, "owner") else repr(x) for x in need.call.arguments)
    hint = f"call {need.call.name}({', '.join(spelled)}) first"
    if need.part not in _REGISTERS or found == UNKNOWN:
        hint = f"call {STARTUP.word()} first" if need.part in _REGISTERS else hint
        return t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()}, which the core is not set up for", *notes, hint=hint)
    what = f"passes {need.value} through {_REGISTERS[need.part]}, which is set to {found}"
    what += ", so the e4m3 bit is wrong" * ({need.value, found} == {"lf8", "e4m3"})
    return t.fault(Hazard.STALE_FORMAT, what, *notes, hint=hint)


def _check_configuration(t: Processor, role: str) -> None:
    """Raises unless the thread's parts of the configuration are as its call needs them."""
    if (t.op, role) not in (known := t.core.machine.needs):
        known[t.op, role] = [each for each in needs(t.op) if PARTS[each.part] == role]
    for need in known[t.op, role]:
        if (found := t.configuration.get(need.part, UNKNOWN)) != need.value:
            raise _unmet(t, need, found)


def _until_a_bank_is_free(t: Processor, *_: Any) -> Waiting | None:
    return Waiting("math to use what it has unpacked", [MATH]) if len(t.core.src) == _SRC_BANKS else None


def _until_unpacked(t: Processor, *_: Any) -> Waiting | None:
    return None if t.core.src else Waiting("the unpacker", [UNPACK])


def _load(
    t: Processor, cb: RingBuffer, page: int, pages: int = 1, decode: Callable[..., Array] = decode_tiles
) -> Array:
    """The registers have 19 bits, so f32 is cut to tf32, or to bf16 for a narrow Dst."""
    cb.check(t, start := cb.front.offset + page * cb.page_bytes, size := pages * cb.page_bytes, False)
    values = decode(cb.read(t, start, size), cb.format)
    t.work(size / _UNPACK_BYTES_A_CYCLE)
    return formulas.truncate(values, 11 if t.core.dst.is_wide else 8) if cb.format == "f32" else values


def _hand_over(t: Processor, *tiles: Array) -> None:
    _check_configuration(t, UNPACK)
    t.core.src.append(Unpacked(list(tiles), t.release(), t.op))


@handles(*(op.word() for op in calls.FPU), role=UNPACK, wait=_until_a_bank_is_free)
def _unpack(t: Processor, *arguments: Any) -> None:
    buffers = [each for each in arguments if type(each) is RingBuffer]
    pages = arguments[-1 - len(buffers) : -1]
    _hand_over(t, *(_load(t, cb, page)[0] for cb, page in zip(buffers, pages, strict=True)))


@handles()
def cfg_write_unpack_address(t: Processor, a: RingBuffer, tile: int) -> None:
    t.core.unpack_address, t.core.late_write = (a, tile), t.op


@handles()
def stallwait_trisc_cfg(t: Processor) -> None:
    t.core.late_write = None


@handles("copy_configured_tile", role=UNPACK, wait=_until_a_bank_is_free)
def _unpack_as_configured(t: Processor, a: RingBuffer, dst: int) -> None:
    if t.core.late_write is not None:
        what, hint = "starts an unpack before its address has landed", "call stallwait_trisc_cfg between the two"
        raise t.fault(Hazard.EARLY_UNPACK, what, (t.core.late_write, "the address is written here"), hint=hint)
    if t.core.unpack_address is None or t.core.unpack_address[0] is not a:
        hint = "call cfg_write_unpack_address first"
        raise t.fault(Hazard.MISSING_INIT, f"unpacks from {a.name} without an address in it", hint=hint)
    _hand_over(t, _load(t, *t.core.unpack_address)[0])
    t.core.unpack_address = None


def _take(t: Processor) -> list[Array]:
    tiles, stamp, op = t.core.src.popleft()
    if op is not t.op:
        raise t.fault(Hazard.RACE, "is out of step with the unpacker", (op, "it gets what was unpacked for this"))
    t.acquire(stamp)
    return tiles


def _watch(t: Processor, tile: Array, axis: Any) -> None:
    """Remembers the first reduction that mixes NaN with numbers, in case the NaN turns out to be padding."""
    if t.core.machine.suspect is None and (found := np.isnan(tile)).any() and (found.any(axis) > found.all(axis)).any():
        t.core.machine.suspect = t.op


def _reduce(t: Processor, so_far: Tile | None, pool: str, dim: str, a: Array, scaler: Array) -> Array:
    axis, place = formulas.REDUCED[dim]
    _watch(t, a, axis)
    scale = scaler[0, 0]
    if (scaler[::FACE_SIDE] != (scale if pool == "sum" else 1)).any():
        what = f"needs {'one number' if pool == 'sum' else '1'} all along rows 0 and 16 of the scaler"
        raise t.fault(Hazard.BAD_SCALER, what, hint="fill its page with fill_page")
    combine = np.add if pool == "sum" else np.maximum
    result = combine.reduce(a * (scale * scale if dim == "scalar" else scale), axis, keepdims=True)
    tile = np.full(_TILE, t.core.machine.undefined, np.float32)
    tile[place] = result if so_far is None else combine(result, so_far.values[place])
    return tile


@handles(*(op.word() for op in calls.FPU), "copy_configured_tile", role=MATH, wait=_until_unpacked)
def _fpu(t: Processor, *arguments: Any) -> None:
    dst, index, (verb, *_, last) = t.core.dst, arguments[-1], t.op.word().split("_")
    part, (a, *others), passes = dst.part(t, MATH), _take(t), 1
    so_far, fidelity, reduced = dst.find(t, part, index), t.core.machine.fidelity, None
    b = others[0][formulas.SPREAD.get(last, ...)] if others else a
    if verb in ("matmul", "mul"):
        if verb == "matmul":
            result = formulas.multiply(np.matmul, a, b, fidelity)
            if np.isnan(result[0, 0]):
                _watch(t, a, 1), _watch(t, b, 0)  # type: ignore[func-returns-value]
        else:
            result = formulas.multiply(np.multiply, b, a, fidelity)
        result, passes = result if so_far is None else result + so_far.values, PHASES[fidelity]
    elif verb == "reduce":
        result, reduced = _reduce(t, so_far, arguments[0], arguments[1], a, b), arguments[1]
    elif verb == "unary":
        result = np.broadcast_to(a[formulas.SPREAD[arguments[0]]], _TILE)
    else:
        result = formulas.SFPU[verb](a, b) if others else a.T if verb == "transpose" else a
    dst.write(t, part, index, result, reduced)
    t.work(passes * CYCLES_PER_MULTIPLY)


def _sfpu(role: str, t: Processor, *arguments: Any) -> None:
    """The pack thread's SFPU calls need not wait for a commit, so only a semaphore can order them after math's."""
    _check_configuration(t, role)
    dst, name = t.core.dst, t.op.word()
    part = dst.part(t, MATH) if role == MATH else dst.parts[dst.releases]
    indices = [each for each in arguments if isinstance(each, int)]
    numbers = arguments[len(indices) :]
    if name == "fill_tile":
        dst.write(t, part, indices[0], np.full(_TILE, numbers[0], np.float32))
    else:
        if role == PACK and indices[0] not in part.tiles and PACK not in dst.held and dst.commits == dst.releases:
            what, hint = "uses a tile of Dst before math has written it", "wait on the semaphore FPU_SFPU first"
            raise t.fault(Hazard.RACE, what, hint=hint)
        tiles = [dst.read(t, part, each) for each in indices[:2]]
        if any((each.values.dtype == np.int32) != ("_int_" in name) for each in tiles):
            raise t.fault(Hazard.STALE_FORMAT, f"gives {name} a tile that is {'not ' * ('_int_' in name)}i32")
        formula = formulas.SFPU[name.partition("_tile")[0] if name.startswith("binary") else name.partition("_")[0]]
        result = formula(*(each.values for each in tiles), *map(np.float32, numbers))
        dst.write(t, part, indices[-1], result, next((each.reduced for each in tiles if each.reduced), None))
    t.work(_SFPU_CYCLES)


handles(*(op.word() for op in calls.SFPU))(partial(_sfpu, MATH))
handles(*(op.word() for op in calls.PACK_SFPU))(partial(_sfpu, PACK))


def _store(t: Processor, out: RingBuffer, page: int, data: Array) -> None:
    _check_configuration(t, PACK)
    out.check(t, start := out.back.offset + page * out.page_bytes, data.size, True)
    out.write(t, start, data)
    t.work(data.size / _PACK_BYTES_A_CYCLE)


@handles()
def pack_tile(t: Processor, index: int, out: RingBuffer, page: int | None) -> None:
    dst = t.core.dst
    values, reduced = dst.read(t, dst.part(t, PACK), index)
    if (values.dtype == np.int32) != (out.format == "i32"):
        raise t.fault(Hazard.STALE_FORMAT, f"packs {values.dtype} as {out.format}, and the packer does not convert it")
    if (mask := t.configuration["mask"]) is not None:
        if mask != reduced:
            what = "packs a tile through a reduction's mask, which zeroes most of it"
            hint = "give a reduction an acquire of its own; with configure=False, call reduce_uninit after its pack"
            raise t.fault(Hazard.STALE_FORMAT, what, (t.configured_at["mask"], "the mask is set here"), hint=hint)
        place, unmasked, values = formulas.UNMASKED[str(mask)], values, np.zeros_like(values)
        values[place] = unmasked[place]
    _store(t, out, out.packed if page is None else page, encode_tiles(values, out.format))
    out.packed += page is None


@handles(*_BLOCKS, role=UNPACK, wait=_until_a_bank_is_free)
def _unpack_block(t: Processor, a: RingBuffer, tiles: int, out: RingBuffer) -> None:
    _hand_over(t, _load(t, a, 0, tiles, decode_rows if t.op.word() == "tilize_block" else decode_tiles))


@handles(*_BLOCKS, role=MATH, wait=lambda t, *_: t.core.dst.until_released(t) or _until_unpacked(t))
def _move_block(t: Processor, a: RingBuffer, tiles: int, out: RingBuffer) -> None:
    t.core.dst.acquire(t)
    (t.core.dst.part(t, MATH).block,) = _take(t)
    t.work(tiles * CYCLES_PER_MULTIPLY)
    t.core.dst.commit(t)


@handles(*_BLOCKS, role=PACK, wait=lambda t, *_: t.core.dst.until_committed(t))
def _pack_block(t: Processor, a: RingBuffer, tiles: int, out: RingBuffer) -> None:
    t.core.dst.wait(t)
    if (block := t.core.dst.part(t, PACK).block) is None:
        raise t.fault(Hazard.DST_MISUSE, "meets tiles that were committed before", hint="pack and release them first")
    if t.op.word() == "tilize_block":
        _store(t, out, 0, encode_tiles(block.reshape(TILE_SIDE, tiles, TILE_SIDE).swapaxes(0, 1), out.format))
    else:
        _store(t, out, 0, encode_rows(block.swapaxes(0, 1), out.format))
    t.core.dst.release(t)
