"""Each call in C++, and the header that has it. A call that is not named here is spelled as in Python."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.ir import metalium_calls as calls
from tilewright.ir import ttkernel
from tilewright.ir.ttkernel import declaration
from tilewright.ir.ttnn import TILE
from tilewright.kernels.configuration import REGISTER_SET_BY
from tilewright.kernels.formats import FORMATS, encode_rows
from tilewright.kernels.tensors import paged

_REDUCE = "<PoolType::{pool}, ReduceDim::REDUCE_{dim}>"
_SPELLINGS = {
    "get_page_noc_addr": "{tensor}.get_noc_addr({rest})",
    "get_noc_addr": "core_address({all})",
    "get_noc_multicast_addr": "rectangle_address({all})",
    "l1_store": "*l1_word({address}) = {value}",
    **{f"noc_semaphore_{each}": "{name}(l1_word({semaphore}), {value})" for each in ("wait", "wait_min", "set")},
    "mailbox_write": "ckernel::mailbox_write(ckernel::{thread}ThreadId, {value})",
    "mailbox_read": "ckernel::mailbox_read(ckernel::{thread}ThreadId)",
    "t6_semaphore_init": "{name}(semaphore::{semaphore}, {value}, {most})",
    "t6_semaphore_post": "{name}<p_stall::MATH | p_stall::WAIT_SFPU>(semaphore::{semaphore})",
    "t6_semaphore_get": "{name}<p_stall::WAIT_SFPU>(semaphore::{semaphore})",
    "t6_semaphore_wait_on_zero": "{name}<p_stall::STALL_MATH | p_stall::STALL_SFPU>(semaphore::{semaphore})",
    "t6_semaphore_wait_on_max": "{name}<p_stall::STALL_SYNC>(semaphore::{semaphore})",
    "reduce_tile": f"{{name}}{_REDUCE}({{operands}})",
    "reduce_init": f"{{name}}{_REDUCE}({{a}}, {{b}}, {{a}})",
    **{f"unary_bcast{each}": "{name}<BroadcastType::{dim}>({operands})" for each in ("", "_init", "_uninit")},
    "pack_untilize_init": "{name}<{tiles}, {tiles}>({a}, {out})",
    "pack_untilize_block": "{name}<{tiles}, {tiles}>({a}, 1, {out}, 0)",
    **{f"{each}_int_tile": "{name}<DataFormat::Int32>({all})" for each in ("add", "sub")},
    # These would otherwise approximate.
    **{name: "{name}<false>({all})" for name in calls.CALLS if name.startswith(("gelu_", "erf_"))},
}
_WORDS = {"sum": "SUM", "max": "MAX", "row": "ROW", "column": "COL", "scalar": "SCALAR", "writer": "Brisc"}
_WORDS |= {"FPU_SFPU": "FPU_SFPU", "SFPU_FPU": "UNPACK_MATH_DONE"} | {each: each.title() for each in ttkernel.TRISCS}
_EIGHT_BIT = {"lf8": "Lf8", "e4m3": "Fp8_e4m3"}
# Under api/compute, by a pattern for the names of its calls.
_HEADERS = {
    "compute_kernel_hw_startup": "compute_kernel_hw_startup",
    "reconfig_data_format": "reconfig_.*",
    "tile_move_copy": "copy_.*",
    "bcast": ".*bcast.*",
    "eltwise_binary": "(add|sub|mul)_(tiles|init)",
    "eltwise_binary_sfpu": ".*_binary_tile",
    "binary_max_min": "binary_.*",
    **{each: f"{each}_.*" for each in ("matmul", "reduce", "transpose", "tilize", "pack_untilize")},
    **{f"{each}_sfpu": f"{each}_.*" for each in ("add_int", "sub_int")},
    **{
        f"eltwise_unary/{each}": f"{each}_tile.*"
        for each in ["exp", "fill", "gelu", "negative", "recip", "relu", "rsqrt", "sqrt"]
    },
    "eltwise_unary/erf_erfc": "erf_.*",
    "eltwise_unary/trigonometry": "(sin|cos)_.*",
    "eltwise_unary/binop_with_scalar": ".*_unary_tile",
}


def headers(thread: ttkernel.Op) -> list[str]:
    names = {op.word() for op in thread.walk() if isinstance(op, ttkernel.Op)}
    found = ["debug/assert"] * ("assert" in names) + ["debug/dprint"] * ("print" in names)
    if thread["kind"] != ttkernel.COMPUTE:
        found.append("dataflow/dataflow_api")
    else:
        used = [header for header, pattern in _HEADERS.items() if any(re.fullmatch(pattern, each) for each in names)]
        found += [f"compute/{each}" for each in ("common", "compute_kernel_api", *used)]
    has_mail = thread["kind"] != ttkernel.COMPUTE and any(each.startswith("mailbox") for each in names)
    return [f"api/{each}.h" for each in sorted(found)] + ["ckernel.h"] * has_mail


def quote(text: str) -> str:
    """Octal escapes end by themselves, and leave nothing that could close the string or a comment."""
    plain = re.compile(rb"[\w {}:;.,=+<>()\[\]!%-]")
    parts = (chr(c) if plain.match(bytes([c])) else f"\\{c:03o}" for c in text.encode(errors="replace"))
    return f'"{"".join(parts)}"'


def _bits(value: float, format: str) -> str:
    """A word that is filled with the value."""
    with np.errstate(all="ignore"):
        word = 0 if FORMATS[format].block_bits else encode_rows(np.full(4, value), format)[:4].view(np.uint32)[0]
    return f"{word:#010x} /* {value:g} */"


def _float(value: float) -> str:
    if math.isfinite(value):
        return f"{np.float32(value)}f"
    return '__builtin_nanf("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"


def _reconfiguration(name: str, cb: Any, text: str) -> str | None:
    format = _EIGHT_BIT.get(declaration(cb)["format"])
    return format and f"reconfig_{REGISTER_SET_BY[name]}_to<DataFormat::{format}>({text})"


def _special(op: ttkernel.Op, given: Mapping[str, str], plain: str) -> list[str]:
    name = op.word()
    moves_a_page = name in ("noc_async_read_page", "noc_async_write_page")
    if moves_a_page and (x := paged(declaration(op["tensor"]))).layout != TILE:
        # The page calls would round a row's size up.
        ends = [f"{given['tensor']}.get_noc_addr({given['page']})", given["address"]]
        return [f"{name.removesuffix('_page')}({', '.join(ends if 'read' in name else ends[::-1])}, {x.page_bytes})"]
    if name == "fill_page":
        cb = declaration(op["cb"])
        return [f"fill_bytes({given['address']}, {cb['page_bytes']}, {_bits(op['value'], cb['format'])})"]
    if name == "fill_padding":
        x = paged(declaration(op["tensor"]))
        bits, exponents = divmod(x.page_bytes, 128)
        arguments = given["page"], given["address"] + f" + {exponents}" * bool(exponents), _bits(op["value"], x.format)
        return [f"fill_padding<{bits}, {x.height}, {x.width}>({', '.join(arguments)})"]
    if name == "pack_tile" and "page" in given:
        return [plain.replace("(", "<true>(", 1)]
    if name.endswith("_unary_tile"):
        with np.errstate(all="ignore"):  # div_unary_tile multiplies, by a reciprocal that the host finds
            value = 1 / np.float64(op["value"]) if name == "div_unary_tile" else op["value"]
        return [f"{name}({given['dst']}, {_bits(value, 'f32')})"]
    if name in REGISTER_SET_BY:
        return [_reconfiguration(name, op.operands[0], *given.values()) or plain]
    if name == "compute_kernel_hw_startup":
        return [plain, *filter(None, map(_reconfiguration, REGISTER_SET_BY, op.operands, given.values()))]
    return [plain]


def spell_call(op: ttkernel.Op, operands: Mapping[str, str]) -> list[str]:
    """One expression, or for a few calls several. ``operands`` has the C++ for those that are present."""
    settings = {
        key: _float(value) if isinstance(value, float) else _WORDS.get(value, str(value))
        for key, value in op.settings.items()
    }
    given = {each.name: text for each in op.PARAMETERS if (text := (operands | settings).get(each.name))}  # type: ignore[operator]
    lists = {"all": given.values(), "operands": operands.values(), "rest": [*given.values()][1:]}
    fields = given | {key: ", ".join(items) for key, items in lists.items()} | {"name": op.word()}
    return _special(op, given, _SPELLINGS.get(op.word(), "{name}({all})").format(**fields))
