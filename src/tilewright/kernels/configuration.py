"""What the unpacker, the FPU, the SFPU and the packer must be set to for each call, and which calls set them."""

from collections.abc import Hashable
from itertools import takewhile
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from tilewright.ir import metalium_calls as calls
from tilewright.ir import ttkernel
from tilewright.ir.metalium_calls import CALLS
from tilewright.ir.ttkernel import MATH, PACK, UNPACK, declaration
from tilewright.kernels.formats import FORMATS

#: The parts of the state, each with the thread that depends on it. ``mode`` is the last init of the unpacker and the
#: FPU, ``mask`` the dimension that the packer masks for a reduction, and ``open`` an init that awaits its uninit.
PARTS = {"srca": UNPACK, "srcb": UNPACK, "mode": UNPACK, "open": UNPACK, "sfpu": MATH}
PARTS |= {"pack": PACK, "mask": UNPACK, "pack_sfpu": PACK}
#: When a kernel starts. The other parts hold whatever the last kernel left.
AT_START: dict[str, Hashable] = {"mask": None, "open": None}
UNKNOWN = "unknown"
STARTUP = CALLS["compute_kernel_hw_startup"]
_FORMAT_SETTERS = {"srca": "reconfig_data_format_srca", "srcb": "reconfig_data_format_srcb"}
_FORMAT_SETTERS["pack"] = "pack_reconfig_data_format"
REGISTER_SET_BY = {name: part for part, name in _FORMAT_SETTERS.items()}
_UNPACKING = {*calls.FPU, *calls.BLOCKS, calls.STEPS_OF_A_COPY[-1]}
_CLOSERS = {f"{stem}_init": f"{stem}_uninit" for stem in ("unary_bcast", "tilize", "pack_untilize")}
_SFPU_PARTS = {calls.init_of(op): "sfpu" for op in calls.SFPU}
_SFPU_PARTS |= {calls.init_of(op): "pack_sfpu" for op in calls.PACK_SFPU}


class SetupCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


class Need(NamedTuple):
    part: str
    value: Hashable
    #: What would meet it.
    call: SetupCall | None


def format_of(cb: SSAValue) -> str:
    return str(declaration(cb)["format"])


def _setup_for(name: str, op: ttkernel.Op) -> SetupCall:
    """A call of that name, with the arguments that the op has under the same names."""
    return SetupCall(name, tuple(op[each.name] for each in CALLS[name].PARAMETERS))


def effects(call: SetupCall) -> dict[str, Hashable]:
    """Buffers of one format need the same settings, so an init is known by its buffers' formats."""
    name, values = call.name, tuple(format_of(x) if isinstance(x, SSAValue) else x for x in call.arguments)
    if name == STARTUP.word():
        return dict(zip(_FORMAT_SETTERS, values, strict=True))
    if name in REGISTER_SET_BY:
        return {REGISTER_SET_BY[name]: values[0]}
    if name in _SFPU_PARTS:
        return {_SFPU_PARTS[name]: name}
    if name == "reduce_uninit":
        return {"mask": None}
    if name in _CLOSERS.values():
        return {"mode": UNKNOWN, "open": None}
    changes: dict[str, Hashable] = {"mode": (name, *values)}
    if name == "reduce_init":
        changes["mask"] = values[1]
    return changes | ({"open": name} if name in _CLOSERS else {})


def closer(op: Operation) -> SetupCall | None:
    """The uninit that must follow the op before any other kind."""
    if not isinstance(op, ttkernel.Op) or type(op) not in _UNPACKING or calls.init_of(type(op)) not in _CLOSERS:
        return None
    return _setup_for(_CLOSERS[calls.init_of(type(op))], op)


def registers(op: ttkernel.Op) -> dict[str, SSAValue]:
    """The buffer that each of SrcA and SrcB is unpacked from."""
    name, a = op.word(), op["a"]
    if not any(each.name == "b" for each in op.PARAMETERS):
        # A copy to 32 bits of Dst adds a zeroed SrcB, whose exponent must then be as wide as SrcA's.
        declared = takewhile(lambda each: each.results, declaration(a).parent.ops)  # type: ignore[union-attr]
        buffers = (each for each in declared if isinstance(each, ttkernel.CircularBuffer))
        uses_b = name == "unary_bcast" or any(FORMATS[each["format"]].is_8_bit_float for each in buffers)
        return {"srca": a, "srcb": a} if uses_b else {"srca": a}
    is_swapped = name == "matmul_tiles" or (name == "reduce_tile" and (op["pool"], op["dim"]) == ("sum", "row"))
    return {"srca": op["b"], "srcb": a} if is_swapped else {"srca": a, "srcb": op["b"]}


def _format(part: str, cb: SSAValue) -> Need:
    return Need(part, format_of(cb), SetupCall(_FORMAT_SETTERS[part], (cb,)))


def no_mask(op: ttkernel.Op) -> Need:
    return Need("mask", None, SetupCall("reduce_uninit", (op["a"],)))


def needs(op: Operation) -> list[Need]:
    """What the core must be set to before the op, in the order in which to set it."""
    if not isinstance(op, ttkernel.Op):
        return []
    if type(op) is calls.PackTile:
        return [_format("pack", op["out"])]
    if type(op) in (*calls.SFPU, *calls.PACK_SFPU):
        name = calls.init_of(type(op))
        return [Need(_SFPU_PARTS[name], name, SetupCall(name, ()))]
    if type(op) not in _UNPACKING:
        return []
    init = _setup_for("copy_init" if type(op) in calls.STEPS_OF_A_COPY else calls.init_of(type(op)), op)
    after = effects(init)
    found = [] if "mask" in after else [no_mask(op)]
    found += [_format(part, cb) for part, cb in registers(op).items()]
    found += [_format("pack", op["out"])] if type(op) in calls.BLOCKS else []
    found += [Need(part, value, init) for part, value in after.items()]
    return found + [Need("open", None, None)] * ("open" not in after)
